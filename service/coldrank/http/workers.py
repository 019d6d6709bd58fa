"""Several worker processes behind one listener.

uvicorn's own supervisor keeps the listener open while its workers drain, and so resets whoever connects meanwhile.
"""

import signal
import socket
import time
from collections.abc import Callable

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import Process

from coldrank.errors import ColdrankError
from coldrank.http.draining import STOP_SIGNALS, DrainingServer, exit_on_signals, ignore_new_connections

_POLL_SECONDS = 0.5
_FROZEN_SECONDS = 120  # without an answer, before a worker is replaced
_STOP_SECONDS = 25  # for open requests to finish, before a worker is killed


class _Worker(Process):
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config, [listener])
        self.start()
        self.child_conn.close()  # or a worker that dies during a health check would be waited for like a frozen one

    def target(self, sockets: list[socket.socket] | None = None) -> None:
        exit_on_signals()
        self._server = DrainingServer(self.config)
        super().target(sockets)


def supervise(config: uvicorn.Config, listener: socket.socket, chore: Callable[[], None]) -> None:
    """Keep the workers running, and call `chore` now and then, until a signal raises `SystemExit`."""
    workers: list[_Worker] = []
    try:
        for _ in range(config.workers):
            workers.append(_Worker(config, listener))
        while True:
            time.sleep(_POLL_SECONDS)
            chore()
            for at, worker in enumerate(workers):
                if not worker.is_alive(_FROZEN_SECONDS):
                    worker.kill()
                    worker.join()
                    if worker.exitcode == STARTUP_FAILURE:
                        raise ColdrankError("a worker failed to start")
                    workers[at] = _Worker(config, listener)
    finally:
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_IGN)
        for worker in workers:
            worker.process.terminate()
        time.sleep(config.timeout_lame_duck)
        ignore_new_connections(listener)
        listener.close()
        end = time.monotonic() + _STOP_SECONDS
        for worker in workers:
            worker.process.join(max(end - time.monotonic(), 0))
            worker.kill()
