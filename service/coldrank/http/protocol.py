"""uvicorn's HTTP, with the limits that it lacks: on headers, on pipelining, and on a reply that is not read."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 1 << 16
MAX_PIPELINED = 256  # requests that one connection has sent ahead of their replies
_LAST_CALL_SECONDS = 0.25


class Protocol(HttpToolsProtocol):
    """A request that comes in one piece never starts the timer."""

    def __init__(self, *, seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None  # since the read in which unfinished headers began

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(self._seconds, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self.flow.write_paused:  # a further request does not excuse a client from reading the last reply
            self._stop_timer()
        if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > MAX_HEADER_BYTES:
            raise ValueError("headers past the limit")  # the parser turns this into a 400
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            if self._head_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are past the limit of {MAX_HEADER_BYTES:,} bytes.")
                return
            self._head_bytes += len(data)
        super().data_received(data)
        # The last case is the rest of a body that has already been refused.
        if self._head_bytes is not None or self.cycle is None or self.cycle.response_complete:
            self._start_timer()

    def shutdown(self) -> None:
        """uvicorn closes a connection that is between requests at once, which resets a request that is on its way."""
        self.retire(within=0)
        if self.cycle is not None and not self.cycle.response_complete:
            super().shutdown()
        elif self._head_bytes is None:  # a client that has only just connected gets its usual time to send
            self._unset_keepalive_if_required()
            seconds = self._seconds if self.cycle is None else _LAST_CALL_SECONDS
            self.timeout_keep_alive_task = self.loop.call_later(seconds, self.timeout_keep_alive_handler)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()
