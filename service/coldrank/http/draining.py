"""Stopping a server without resetting any connection that the kernel has accepted for it."""

import asyncio
import ctypes
import selectors
import signal
import socket
import struct
import sys
import time
from contextlib import suppress

import uvicorn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS, _LONGEST_EMPTYING = 0.05, 2
_SO_ATTACH_FILTER = 26
# A packet filter in classic BPF. Each line is an opcode, the jumps if true and if false, and an operand.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the TCP header's flags
    (0x45, 0, 1, 0x02),  # is SYN among them?
    (0x06, 0, 0, 0),  # then drop the packet
    (0x06, 0, 0, 0xFFFFFFFF),  # else keep it whole
)


def exit_on_signals() -> None:
    """So that temporary files are removed. uvicorn takes these signals over, and raises them again once it is done."""
    for stop in STOP_SIGNALS:
        signal.signal(stop, lambda *_: sys.exit(0))


def ignore_new_connections(listener: socket.socket) -> None:
    """Closing a listener resets the connections in its queue, so the queue first has to stop filling.

    A client that is ignored tries again, and is then refused. Only Linux can do this.
    """
    if sys.platform == "linux":
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in _DROP_SYN))
        with suppress(OSError):
            pointer = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, pointer)


class DrainingServer(uvicorn.Server):
    """After a signal it goes on for `timeout_lame_duck`, takes what is left in the listener's queue, and then stops."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.server_state.lame_duck = True  # from now on, each reply closes its connection
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        end = time.monotonic() + self.config.timeout_lame_duck
        self.config.timeout_lame_duck = 0  # or uvicorn would wait again
        while time.monotonic() < end and not self.force_exit:
            await asyncio.sleep(_POLL_SECONDS)
        with selectors.DefaultSelector() as queue:
            for listener in sockets or ():
                queue.register(listener, selectors.EVENT_READ)
                if self.config.workers == 1:  # otherwise the supervisor does it, since one worker may stop alone
                    ignore_new_connections(listener)
            while time.monotonic() < end + _LONGEST_EMPTYING:
                was_empty = not queue.select(0)
                await asyncio.sleep(_POLL_SECONDS)  # for handshakes to end, and for the event loop to accept them
                if was_empty and not queue.select(0):
                    break
        await super().shutdown(sockets)
