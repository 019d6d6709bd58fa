"""Several worker processes behind one listener.

uvicorn's own supervisor keeps the listener open while its workers drain, and so resets whoever connects meanwhile.
"""

import logging
import multiprocessing
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import uvicorn
from uvicorn.supervisors.multiprocess import Process

from coldrank.errors import ColdrankError, StateError
from coldrank.http.draining import STOP_SIGNALS, exit_on_signals, ignore_new_connections

log = logging.getLogger("coldrank")
Answer = TypeVar("Answer")
_POLL_SECONDS = 0.5
_FROZEN_SECONDS = 120  # without an answer, before a worker is replaced
_STOP_SECONDS = 25  # for open requests to finish, before a worker is killed
_OUTAGE_SECONDS = 2  # between tries to start while the live state is out of reach
_MOST_CRASHES = 3  # in a row, of workers that never became ready


class _Worker(Process):
    def __init__(
        self, kind: type[uvicorn.Server], config: uvicorn.Config, listener: socket.socket, crashes: int = 0
    ) -> None:
        """`crashes` counts the workers before this one that crashed as they started."""
        super().__init__(config, [listener])
        self._kind, self._crashes, self._was_ready = kind, crashes, False
        self._errors, self._report = multiprocessing.Pipe(duplex=False)
        self.start()
        self.child_conn.close()  # or a worker that dies during a health check would be waited for like a frozen one
        self._report.close()

    def target(self, sockets: list[socket.socket] | None = None) -> None:
        """This runs in the worker, and all the other methods in the parent."""
        exit_on_signals()
        _stop_with_parent()
        self._server = self._kind(self.config)
        try:
            super().target(sockets)
        except StateError as error:
            log.error("A worker cannot start yet: %s", error)
            time.sleep(_OUTAGE_SECONDS)
            self._report.send(None)
        except ColdrankError as error:
            self._report.send(str(error))
            sys.exit(1)

    def kept_running(self, listener: socket.socket) -> "_Worker":
        """This worker, or else a new one in its place. Raises `ColdrankError` if a new one would be of no use."""
        if self.is_alive(_FROZEN_SECONDS) and not self._errors.poll():
            self._was_ready = self._was_ready or self.is_ready(_FROZEN_SECONDS)
            return self
        self.process.join(_POLL_SECONDS)  # for its own exit status
        self.kill()
        self.join()
        crashes = 0 if self._was_ready else self._crashes + 1
        with self._errors, suppress(EOFError):
            if cause := self._errors.recv():
                raise ColdrankError(cause)
            crashes = 0  # an outage of the live state, which must not stop the workers that are scoring
        if crashes == _MOST_CRASHES:
            raise ColdrankError(f"{crashes} workers in a row failed to start; the last {_ending(self.exitcode)}")
        return _Worker(self._kind, self.config, listener, crashes)


def _ending(status: int | None) -> str:
    if status == -9:
        return "was killed, which often means that memory ran out"
    if status and status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"ended with status {status}, and its traceback is above"


def _stop_with_parent() -> None:
    """Or the children of a killed server would keep its port and its GPU."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()


@contextmanager
def in_a_child(work: Callable[[], AbstractContextManager[Answer]]) -> Iterator[Answer]:
    """Enter `work()` in a new process, which stays inside it until this block ends. Raises its `ColdrankError`."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=_answer, args=(work, theirs))
    child.start()
    theirs.close()
    try:
        try:
            answer, cause = ours.recv()
        except EOFError:
            child.join()
            raise ColdrankError(f"the process that loads the model {_ending(child.exitcode)}") from None
        if cause:
            raise ColdrankError(cause)
        yield answer
    finally:
        child.terminate()
        child.join(_STOP_SECONDS)
        child.kill()


def _answer(work: Callable[[], AbstractContextManager[object]], parent: Connection) -> None:
    exit_on_signals()
    _stop_with_parent()
    try:
        with work() as answer:
            parent.send((answer, None))
            parent.poll(None)
    except (ColdrankError, OSError) as error:
        parent.send((None, str(error)))


def supervise(
    kind: type[uvicorn.Server], config: uvicorn.Config, listener: socket.socket, chore: Callable[[], None]
) -> None:
    """Keep the workers running, and call `chore` now and then, until a signal raises `SystemExit`.

    Raises `ColdrankError` if workers cannot start, or if one has lost its GPU.
    """
    workers: list[_Worker] = []
    try:
        for _ in range(config.workers):
            workers.append(_Worker(kind, config, listener))
        while True:
            time.sleep(_POLL_SECONDS)
            chore()
            for at, worker in enumerate(workers):
                workers[at] = worker.kept_running(listener)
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
