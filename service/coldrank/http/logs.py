"""Logs, one JSON object a line. They hold no token, no id and no feature's value."""

import itertools
import logging
import re
import secrets
import time
import traceback
from datetime import UTC, datetime
from typing import Any

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coldrank.errors import ColdrankError
from coldrank.http.wire import header, refusal

log = logging.getLogger("coldrank")
_LINES_PER_SECOND = 20  # about failed requests, so that an overload is not made worse by its own log
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_ROUTE = re.compile(r"/(score|items|users|feedback|model|metrics|healthz|readyz|docs|openapi\.json)\b")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:  # an exception's own message may quote a value
            frames = traceback.extract_tb(record.exc_info[2])
            line["exception"] = type(record.exc_info[1]).__name__
            line["frames"] = [f"{frame.filename}:{frame.lineno}" for frame in frames]
        return orjson.dumps(line).decode()


LOGGING: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": JsonFormatter}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"coldrank": {"level": "INFO"}},
}


def log_as_json() -> None:
    """For a process whose root logger belongs to another program."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


class RequestLog:
    """Gives every reply an `X-Request-ID`, and logs it. An endpoint leaves its refusal in `scope["error"]`."""

    def __init__(self, everything: bool) -> None:
        self._everything = everything
        self._prefix, self._numbers = secrets.token_hex(6).encode(), itertools.count(1)
        self._second = self._lines = 0

    async def around(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, given = time.perf_counter(), 0, header(scope, b"x-request-id")
        identifier = given if given and _REQUEST_ID.fullmatch(given) else b"%b-%x" % (self._prefix, next(self._numbers))

        async def stamped(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status, message["headers"] = message["status"], [*message["headers"], (b"x-request-id", identifier)]
                if self._everything or (status >= 400 and self._has_room()):
                    log.log(_level(status), "request", extra=_fields(scope, identifier, status, started))
            await send(message)

        try:
            await app(scope, receive, stamped)
        except Exception:
            log.exception("unexpected failure", extra=_fields(scope, identifier, 500, started))
            if not status:
                await refusal(ColdrankError("the server failed; its log has this request's id"))(
                    scope, receive, stamped
                )

    def _has_room(self) -> bool:
        second = int(time.monotonic())
        self._second, self._lines = second, self._lines + 1 if second == self._second else 1
        return self._lines <= _LINES_PER_SECOND


def _level(status: int) -> int:
    return logging.ERROR if status >= 500 else logging.WARNING if status >= 400 else logging.INFO


def _fields(scope: Scope, identifier: bytes, status: int, started: float) -> dict[str, Any]:
    route, error = _ROUTE.match(scope["path"]), scope.get("error")
    fields = {
        "request_id": identifier.decode(),
        "method": scope["method"],
        "route": route and route[0],
        "status": status,
        "ms": round(1000 * (time.perf_counter() - started), 2),
    }
    return {"fields": fields | ({"detail": str(error)} if error and status != 422 else {})}  # a 422 quotes the request
