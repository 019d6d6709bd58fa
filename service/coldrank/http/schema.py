"""Replies, and the OpenAPI description of the endpoints that read their own bodies."""

from typing import Any

from pydantic import BaseModel, Field

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Precision, Quality
from coldrank.live.bodies import Feedback, Items, Users
from coldrank.live.catalog import LiveCatalog
from coldrank.ranker import Ranker
from coldrank.request import ScoreRequest
from coldrank.spec import COLUMN_SECTIONS


class ScoreReply(BaseModel):
    model: str = Field(description="The version that scored")
    items: list[int | float | str] = Field(
        description='Ids as sent, or for "all" as stored; positions, if the spec has no item id'
    )
    scores: list[float] = Field(description="The main label's probabilities")
    objectives: dict[str, list[float]] | None = Field(None, description="With several labels, each one's predictions")
    rank_values: list[float] | None = Field(None, description="With `rank_by`, the blend times any bid")
    unknown_items: int = Field(description="Candidates that the catalog lacks; they are scored all the same")
    explain: dict[str, Any] | None = Field(None, description="If asked for: the `time`, the `user` and the `items`")


class Written(BaseModel):
    written: int


class Recorded(BaseModel):
    stored: int = Field(description="New events")
    upgraded: int = Field(description="Known events that gained a click or a further label")
    duplicates: int = Field(description="Events that changed nothing")


class Problem(BaseModel):
    detail: str
    field: str | None = None


class ModelInfo(BaseModel):
    version: str
    model: str
    labels: list[str] = Field(description="What it predicts, the main label first")
    features: list[str]
    hidden: list[int]
    precision: Precision
    device: str
    engine: str = Field(description="What is really in use: native, onnxruntime or torch")
    native_path: str | None = Field(description="The native engine's instruction set and precision")
    note: str = Field(description="Why the GPU or the native engine is not in use")
    items: int
    users: int
    columns: dict[str, dict[str, str]] = Field(description="By section, the kind of each column that the spec knows")
    attributes: dict[str, str] = Field(description="The kind of each further item column that `where` can read")
    quality: dict[str, Quality]

    @classmethod
    def of(cls, ranker: Ranker, live: LiveCatalog | None = None) -> "ModelInfo":
        card, snapshot = ranker.bundle.card, ranker.bundle.snapshot
        attributes = (live.features.snapshot if live else snapshot).attributes
        return cls(
            version=ranker.version,
            model=card.model,
            labels=list(snapshot.spec.data.labels),
            features=list(snapshot.encoder.features),
            hidden=list(card.hidden),
            precision=card.precision,
            device=ranker.engine.device,
            engine=ranker.engine.name,
            native_path=ranker.engine.native_path,
            note=ranker.engine.note,
            items=len(snapshot.items),
            users=len(snapshot.users),
            columns={
                section: {name: column.kind for name, column in snapshot.spec.inputs(section).items()}
                for section in COLUMN_SECTIONS
            },
            attributes={name: column.kind for name, column in attributes.kinds.items()},
            quality=card.quality,
        )


def _json(model: type[BaseModel], **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": model.model_json_schema(), **more}}}


_REFUSALS = {
    "401": "The token is missing or wrong",
    "403": "Writes are off, or `explain` is",
    "408": "The body came too slowly",
    "413": "The body is too large",
    "422": "The request is wrong at `field`",
    "429": "Too many events are waiting to be learned",
    "503": "Not now; try again after `Retry-After` seconds",
    "507": "The disk is full, and nothing was stored",
}


def _operation(summary: str, reply: type[BaseModel], refusals: str, **more: Any) -> dict[str, Any]:
    responses = {status: {"description": _REFUSALS[status], **_json(Problem)} for status in refusals.split()}
    return {"summary": summary, "responses": {"200": {"description": "Done", **_json(reply)}, **responses}, **more}


def _body(request: type[BaseModel], example: Any) -> dict[str, Any]:
    return {"required": True, **_json(request, example=example)}


def own_paths(bundle: Bundle, guarded: bool) -> dict[str, Any]:
    """The examples work as they stand. They show nothing about any user, since the document needs no token, and
    where scoring is `guarded` nothing about any item either."""
    data = bundle.spec.data
    ids: list[Any] = [1, 2, 3] if guarded else bundle.sample().item_ids[:3]
    ids = ids if ids and data.item_id else [{}, {}]
    user, item = ({name: "example"} if name else {} for name in (data.user_id, data.item_id))
    score = {"user": {data.user_id: 7} if data.user_id else {}, "items": ids, "top_k": 2}
    scoring = _operation(
        "Score one user against many items",
        ScoreReply,
        "401 403 408 413 422 503",
        requestBody=_body(ScoreRequest, score),
        **({"security": [{"scoring": []}]} if guarded else {}),
    )
    paths: dict[str, Any] = {"/score": {"post": scoring}}

    def write(summary: str, reply: type[BaseModel], refusals: str = "", **more: Any) -> dict[str, Any]:
        return _operation(summary, reply, f"401 403 408 413 422 {refusals} 503 507", security=[{"writing": []}], **more)

    for name, request, row in (("items", Items, item), ("users", Users, user)):
        paths[f"/{name}"] = {"put": write(f"Add or change {name}", Written, requestBody=_body(request, {name: [row]}))}
        identifier = {"name": "id", "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        paths[f"/{name}/{{id}}"] = {"delete": write(f"Delete one of the {name}", Written, parameters=[identifier])}
    label = {data.label: 0} if data.label else {}
    events = _body(Feedback, {"events": [{"event_id": "example", **user, **item, **label}]})
    return paths | {"/feedback": {"post": write("Store impressions and clicks", Recorded, "429", requestBody=events)}}
