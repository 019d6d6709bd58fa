"""Replies, and the OpenAPI description of the endpoints that read their own bodies."""

from typing import Any

from pydantic import BaseModel, Field

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Precision, Quality
from coldrank.ranker import Ranker
from coldrank.request import ScoreRequest


class ScoreReply(BaseModel):
    model: str = Field(description="The version that scored")
    items: list[int | float | str] = Field(description="Ids as sent; positions, if the spec has no item id")
    scores: list[float] = Field(description="Click probabilities")
    unknown_items: int = Field(description="Candidates that the catalog lacks; they are scored all the same")


class Problem(BaseModel):
    detail: str
    field: str | None = None


class ModelInfo(BaseModel):
    version: str
    model: str
    features: list[str]
    hidden: list[int]
    precision: Precision
    device: str
    engine: str
    items: int
    users: int
    columns: dict[str, dict[str, str]] = Field(description="By section, the kind of each column that the spec knows")
    quality: dict[str, Quality]

    @classmethod
    def of(cls, ranker: Ranker, engine: str) -> "ModelInfo":
        card, assets = ranker.bundle.card, ranker.bundle.assets
        return cls(
            version=ranker.version,
            model=card.model,
            features=list(assets.encoder.features),
            hidden=list(card.hidden),
            precision=card.precision,
            device=ranker.engine.device,
            engine=engine,
            items=len(assets.items),
            users=len(assets.users),
            columns={
                section: {name: column.kind for name, column in assets.spec.inputs(section).items()}
                for section in ("user", "context", "item")
            },
            quality=card.quality,
        )


def _json(model: type[BaseModel], **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": model.model_json_schema(), **more}}}


def operation(summary: str, request: type[BaseModel], example: Any, reply: type[BaseModel]) -> dict[str, Any]:
    refusals = {
        "408": "The body came too slowly",
        "413": "The body is too large",
        "422": "The request is wrong at `field`",
        "503": "Not now; try again after `Retry-After` seconds",
    }
    responses = {status: {"description": text, **_json(Problem)} for status, text in refusals.items()}
    return {
        "summary": summary,
        "requestBody": {"required": True, **_json(request, example=example)},
        "responses": {"200": {"description": "Done", **_json(reply)}, **responses},
    }


def score_operation(bundle: Bundle) -> dict[str, Any]:
    """The example works as it stands. It shows nothing about any user, since the document needs no token."""
    data, ids = bundle.spec.data, bundle.sample().item_ids[:3]
    example = {"user": {data.user_id: 7} if data.user_id else {}, "items": ids or [{}, {}], "top_k": 2}
    return operation("Score one user against many items", ScoreRequest, example, ScoreReply)
