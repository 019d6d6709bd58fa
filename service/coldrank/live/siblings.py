"""The other workers of one server. Each takes in a write before it is acknowledged, so no request waits for one."""

import logging
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from coldrank.errors import StateError

log = logging.getLogger("coldrank")
_WAIT_SECONDS = 10
_DONE, _FAILED = b"+", b"-"
_UNCONFIRMED = "the write is stored, but a worker could not read it in time; it is safe to send again"


class Siblings:
    """Each listens on a socket in a folder of the server's own. A connection asks it to catch up."""

    def __init__(self, folder: Path, catch_up: Callable[[], object]) -> None:
        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                reply = _FAILED
                try:
                    catch_up()
                    reply = _DONE
                except Exception as error:
                    if not isinstance(error, StateError):  # which the worker's own polling reports
                        log.exception("unexpected failure")
                with suppress(OSError):
                    self.request.sendall(reply)

        self._own = folder / f"{os.getpid()}.worker"
        self._own.unlink(missing_ok=True)
        server = socketserver.UnixStreamServer(str(self._own), Handler)
        server.socket.listen(socket.SOMAXCONN)
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """They work while the block runs, and have every earlier write when it ends. A dead one needs none."""
        with ExitStack() as stack:
            asked = []
            for path in set(self._own.parent.glob("*.worker")) - {self._own}:
                if not psutil.pid_exists(int(path.stem)):
                    path.unlink(missing_ok=True)
                    continue
                with _unless_dead():
                    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(_WAIT_SECONDS)
                    connection.connect(str(path))
                    asked.append(connection)
            yield
            for connection in asked:
                with _unless_dead():
                    if connection.recv(1) == _FAILED:
                        raise StateError(_UNCONFIRMED)


@contextmanager
def _unless_dead() -> Iterator[None]:
    try:
        yield
    except (ConnectionError, FileNotFoundError):
        pass
    except OSError as error:
        raise StateError(_UNCONFIRMED) from error
