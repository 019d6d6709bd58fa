"""`PUT` and `DELETE` of items and users, and `POST /feedback`."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from coldrank.errors import ColdrankError, WritesOffError
from coldrank.features.crosses import Entity
from coldrank.http.metrics import Metrics
from coldrank.http.scheduler import Scheduler
from coldrank.http.settings import Settings
from coldrank.http.wire import read_body, require_token, to_json
from coldrank.live.bodies import Feedback, Items, Users
from coldrank.live.served_models import note_served
from coldrank.live.writer import Writer
from coldrank.serving import Serving

MAX_WAITING = 64
_DEADLINE_SECONDS = 60
Action = Callable[[Writer, bytes, dict[str, Any]], dict[str, int]]


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # an id may hold a slash or a line break


register_url_convertor("any_text", _AnyText())


class Writes:
    """They run on a thread of their own, one at a time."""

    def __init__(self, serving: Serving, settings: Settings, metrics: Metrics) -> None:
        self._serving, self._settings, self._metrics = serving, settings, metrics
        self._writer = None
        if serving.store:
            note_served(serving.store, settings.bundle, serving.version.ranker.bundle.spec)
        if serving.store and settings.token:
            self._writer = Writer(serving.store, serving.latest, settings.max_unlearned, serving.show, serving.others)
        self.scheduler = Scheduler(1, MAX_WAITING)

    def routes(self) -> list[Route]:
        actions: list[tuple[str, str, Action]] = [
            ("PUT", "/items", lambda writer, body, _: _put(writer, "item", Items.parse(body).items)),
            ("PUT", "/users", lambda writer, body, _: _put(writer, "user", Users.parse(body).users)),
            ("DELETE", "/items/{id:any_text}", lambda writer, _, path: _delete(writer, "item", path["id"])),
            ("DELETE", "/users/{id:any_text}", lambda writer, _, path: _delete(writer, "user", path["id"])),
            ("POST", "/feedback", lambda writer, body, _: self._record(writer, Feedback.parse(body).events)),
        ]
        return [Route(path, partial(self._answer, action), methods=[method]) for method, path, action in actions]

    async def _answer(self, action: Action, request: Request) -> Response:
        try:
            if self._writer is None:
                raise WritesOffError("writes are off; start the server with both --state and COLDRANK_TOKEN")
            require_token(request.scope, self._settings.token, "COLDRANK_TOKEN")
            body = await read_body(request.scope, request.receive, self._settings)
            work = partial(action, self._writer, body, request.path_params)
            reply = await self.scheduler.run(work, len(body), time.perf_counter() + _DEADLINE_SECONDS)
        except ColdrankError as error:
            self._metrics.writes.labels(str(error.status)).inc()
            raise
        except ClientDisconnect:
            return Response(status_code=400)
        self._metrics.writes.labels("200").inc()
        return Response(to_json(reply), media_type="application/json")

    def _record(self, writer: Writer, rows: list[dict[str, Any]]) -> dict[str, int]:
        version = self._serving.version
        live = version.live.features if version.live else version.latest()
        receipt = writer.record(live.converter.feedback(rows, writer.others().columns))._asdict()
        for outcome, count in receipt.items():
            self._metrics.events.labels(outcome).inc(count)
        return receipt


def _put(writer: Writer, entity: Entity, rows: list[dict[str, Any]]) -> dict[str, int]:
    writer.put(entity, rows)
    return {"written": len(rows)}


def _delete(writer: Writer, entity: Entity, identifier: str) -> dict[str, int]:
    writer.delete(entity, identifier)
    return {"written": 1}
