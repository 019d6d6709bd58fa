"""Reading a request's body and writing a reply, in plain ASGI."""

import asyncio
import hashlib
import hmac
import io
import os
from contextlib import suppress
from typing import Any

import orjson
from pydantic import SecretStr
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from coldrank.errors import ColdrankError, RequestError, SlowClientError, TokenError, TooLargeError
from coldrank.http.memory import LONG_BODY, SHORT_BODY, Claim, NoRoomError
from coldrank.http.settings import Settings

_WAIT_SECONDS, _STALLED_AFTER = 0.25, 4
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: _RETRY, 503: _RETRY}


def header(scope: Scope, name: bytes) -> bytes | None:
    return next((value for key, value in scope["headers"] if key == name), None)


def has_token(scope: Scope, token: SecretStr) -> bool:
    """Digests are compared, so the time taken tells nothing of the token, not even its length."""
    scheme, _, given = (header(scope, b"authorization") or b"").partition(b" ")
    ours, theirs = (hashlib.sha256(text).digest() for text in (os.fsencode(token.get_secret_value()), given.strip()))
    return hmac.compare_digest(ours, theirs) and scheme.lower() == b"bearer"


def require_token(scope: Scope, token: SecretStr, variable: str) -> None:
    if not has_token(scope, token):
        raise TokenError(f"send the header `Authorization: Bearer ...` with the server's {variable}")


async def read_body(scope: Scope, receive: Receive, settings: Settings) -> bytes:
    """A body that is safe to parse. One that is too large, as text or as objects, is refused as soon as that shows."""
    claim: Claim = scope["claim"]
    declared = int(header(scope, b"content-length") or 0)
    _check_size(declared, settings)
    body, reserved = io.BytesIO(), SHORT_BODY
    try:
        async with asyncio.timeout(settings.client_timeout_s):
            while True:
                if max(declared, body.tell()) > reserved:
                    reserved = declared or settings.max_body_bytes
                    await claim.reserve_upload(reserved)
                message = await (receive() if reserved == SHORT_BODY else _unless_stalled(receive, claim))
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body.write(message.get("body", b""))
                _check_size(body.tell(), settings)
                if not message.get("more_body"):
                    break
    except TimeoutError as error:
        if claim.waiting:
            raise NoRoomError from error
        raise SlowClientError(f"body: did not arrive within {settings.client_timeout_s:g} s") from error
    claim.shrink_upload(body.tell())
    if body.tell() > LONG_BODY:
        await claim.reserve_objects(body.getvalue())
    return body.getvalue()


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise TooLargeError(f"body: is past the limit of {settings.max_body_bytes:,} bytes")


async def _unless_stalled(receive: Receive, claim: Claim) -> Message:
    """An upload that has stopped gives up its room, if another one is waiting for it."""
    while True:
        for _ in range(_STALLED_AFTER):  # several short waits, since a busy event loop would use up one long one
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    return await receive()
        if claim.is_in_the_way():
            raise SlowClientError("body: stopped arriving while other requests were waiting")


def to_json(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


async def send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    is_long = len(body) > LONG_BODY
    await send({"type": "http.response.body", "body": body, "more_body": is_long})
    if is_long:  # this waits for the client to read, and until then the reply counts against the request's claim
        await send({"type": "http.response.body"})


def refusal(error: ColdrankError) -> Response:
    document = {"detail": str(error)} | ({"field": error.field} if isinstance(error, RequestError) else {})
    return Response(to_json(document), error.status, _HEADERS.get(error.status), "application/json")
