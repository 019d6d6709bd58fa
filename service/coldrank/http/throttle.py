"""Keeping a busy side route from taking the time that scoring needs."""

import asyncio
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from coldrank.errors import OverloadError
from coldrank.http.wire import refusal

_REST_PER_WORK = 9  # so these requests get a tenth of the time
_SHORTEST_REST = 0.001  # seconds; it stands for reading the request, which happens before its turn
_LONGEST_TURN = 0.5  # seconds; a client that reads slowly then goes on beside the next one
_LONGEST_WAIT = 10  # seconds


class Throttle:
    """Requests take turns, and while `is_needed()` each turn is followed by a rest that grows with its length."""

    def __init__(self, is_needed: Callable[[], bool], longest_rest: float) -> None:
        self._is_needed, self._longest_rest = is_needed, longest_rest
        self._turn, self._rested_at = asyncio.Lock(), 0.0

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(_LONGEST_WAIT):
                await self._turn.acquire()
        except TimeoutError:
            scope["error"] = error = OverloadError("too many requests are waiting for routes other than /score")
            return await refusal(error)(scope, receive, send)
        try:
            if self._is_needed() and time.monotonic() < self._rested_at:
                await asyncio.sleep(self._rested_at - time.monotonic())
            started, answer = time.monotonic(), asyncio.ensure_future(app(scope, receive, send))
            await asyncio.wait([answer], timeout=_LONGEST_TURN)
            ended = time.monotonic()
            self._rested_at = ended + min(_SHORTEST_REST + _REST_PER_WORK * (ended - started), self._longest_rest)
        finally:
            self._turn.release()
        await answer
