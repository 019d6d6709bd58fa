"""Reading a request's body and writing a reply, in plain ASGI."""

import asyncio
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from coldrank.errors import ColdrankError, RequestError, SlowClientError, TooLargeError

BODY_SECONDS = 10


def header(scope: Scope, name: bytes) -> bytes | None:
    return next((value for key, value in scope["headers"] if key == name), None)


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """A body past `limit` bytes is refused as soon as that shows, and a slow one after `BODY_SECONDS`."""
    too_large = f"body: is past the limit of {limit:,} bytes"
    if int(header(scope, b"content-length") or 0) > limit:
        raise TooLargeError(too_large)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                if size > limit:
                    raise TooLargeError(too_large)
                if not message.get("more_body"):
                    return b"".join(chunks)
    except TimeoutError as error:
        raise SlowClientError(f"body: did not arrive within {BODY_SECONDS} s") from error


def to_json(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


async def send_json(send: Send, body: bytes, status: int = 200, headers: tuple[tuple[bytes, bytes], ...] = ()) -> None:
    common = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": [*common, *headers]})
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Send, error: ColdrankError) -> None:
    document = {"detail": str(error)} | ({"field": error.field} if isinstance(error, RequestError) else {})
    headers = {408: ((b"connection", b"close"),), 503: ((b"retry-after", b"1"),)}.get(error.status, ())
    await send_json(send, to_json(document), error.status, headers)
