"""The other workers of one server. Each takes in a write before it is acknowledged, so no request waits for one.

A worker that does not answer in time, because it is frozen or far behind, must not fail the write. The write is then
noted as overdue, and every worker catches up before it scores again.
"""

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
_WAIT_SECONDS, _SHORT_WAIT_SECONDS = 2.0, 0.02  # for a worker, and for one that missed the last write too
_DONE, _FAILED = b"+", b"-"
_UNCONFIRMED = "the write is stored, but a worker could not read it; it is safe to send again"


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

        self._catch_up, self._slow = catch_up, set[Path]()
        # It grows by a byte for each overdue write, which takes no lock that a frozen worker could hold.
        self._overdue, self._overdue_seen = os.open(folder / "overdue", os.O_CREAT | os.O_APPEND | os.O_WRONLY), 0
        self._own = folder / f"{os.getpid()}.worker"
        self._own.unlink(missing_ok=True)
        server = socketserver.UnixStreamServer(str(self._own), Handler)
        server.socket.listen(socket.SOMAXCONN)
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()

    def catch_up_if_overdue(self) -> None:
        """Call it before scoring."""
        if (overdue := os.fstat(self._overdue).st_size) > self._overdue_seen:
            self._catch_up()
            self._overdue_seen = overdue

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """They work while the block runs. Once it ends, none scores without every earlier write."""
        slow: set[Path] = set()

        @contextmanager
        def asking(path: Path) -> Iterator[None]:
            try:
                yield
            except (ConnectionError, FileNotFoundError):
                pass  # it is dead, and its replacement reads the whole store
            except OSError:
                slow.add(path)

        with ExitStack() as stack:
            asked = {}
            for path in set(self._own.parent.glob("*.worker")) - {self._own}:
                if not psutil.pid_exists(int(path.stem)):
                    path.unlink(missing_ok=True)
                    continue
                with asking(path):
                    connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                    connection.settimeout(_SHORT_WAIT_SECONDS if path in self._slow else _WAIT_SECONDS)
                    connection.connect(str(path))
                    asked[path] = connection
            yield
            for path, connection in asked.items():
                with asking(path):
                    if connection.recv(1) == _FAILED:
                        raise StateError(_UNCONFIRMED)
        self._slow = slow
        if slow:
            os.write(self._overdue, b".")
