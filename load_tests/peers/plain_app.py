"""Peer (a): the FastAPI app that a careful engineer would put around an ONNX file. Items come as JSON rows."""

import gc
import os
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from flat import FlatModel
from pydantic import BaseModel
from typing_extensions import TypedDict

model = FlatModel(Path(os.environ["FLAT_MODEL"]), int(os.environ["FLAT_THREADS"]))
app = FastAPI()


def _row(entity: str) -> Any:
    """A typed dictionary, which pydantic checks faster than it builds a model."""
    fields = {
        name: type(each["values"][0]) if "values" in each else float for name, each in model.layout[entity].items()
    }
    return TypedDict(entity, fields)  # type: ignore[operator]


User, Item = _row("user"), _row("item")


class Request(BaseModel):
    user: User  # type: ignore[valid-type]
    items: list[Item]  # type: ignore[valid-type]
    top_k: int


class Reply(BaseModel):
    items: list[int]
    scores: list[float]


@app.get("/readyz")
async def ready() -> bool:
    return True


@app.post("/score")
def score(request: Request) -> Reply:
    items: list[Any] = request.items
    order, scores = model.best(model.encode(request.user, items), request.top_k)
    return Reply(items=[items[at]["item_id"] for at in order.tolist()], scores=scores.tolist())


gc.freeze()
