"""Reading a request's body and writing a reply, in plain ASGI."""

import asyncio
import hashlib
import hmac
import os
from typing import Any

import orjson
from pydantic import SecretStr
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coldrank.errors import ColdrankError, RequestError, SlowClientError, TokenError, TooLargeError
from coldrank.http.settings import Settings

_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}


def header(scope: Scope, name: bytes) -> bytes | None:
    return next((value for key, value in scope["headers"] if key == name), None)


def require_token(scope: Scope, token: SecretStr, variable: str) -> None:
    """Digests are compared, so the time taken tells nothing of the token, not even its length."""
    scheme, _, given = (header(scope, b"authorization") or b"").partition(b" ")
    ours, theirs = (hashlib.sha256(text).digest() for text in (os.fsencode(token.get_secret_value()), given.strip()))
    if not hmac.compare_digest(ours, theirs) or scheme.lower() != b"bearer":
        raise TokenError(f"send the header `Authorization: Bearer ...` with the server's {variable}")


async def read_body(scope: Scope, receive: Receive, settings: Settings) -> bytes:
    """A body that is too large is refused as soon as that shows."""
    limit, seconds = int(settings.max_body_mb * 2**20), settings.client_timeout_s
    too_large = f"body: is past the limit of {limit:,} bytes"
    if int(header(scope, b"content-length") or 0) > limit:
        raise TooLargeError(too_large)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(seconds):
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
        raise SlowClientError(f"body: did not arrive within {seconds:g} s") from error


def to_json(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


async def send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def refusal(error: ColdrankError) -> Response:
    document = {"detail": str(error)} | ({"field": error.field} if isinstance(error, RequestError) else {})
    return Response(to_json(document), error.status, _HEADERS.get(error.status), "application/json")
