"""A server as a child process on loopback, and what it costs."""

import http.client
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from coldrank.bench.generator import LOOPBACK
from coldrank.errors import ColdrankError

COLDRANK = (sys.executable, "-m", "coldrank")
_START_SECONDS = 300
_STOP_SECONDS = 10
_ADDRESS = re.compile(rf"http://{re.escape(LOOPBACK)}:([1-9][0-9]*)")


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    port: int
    ready_seconds: float  # from its start to its first answer

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def cpu_seconds(self) -> float:
        return _total(self.process, lambda each: sum(each.cpu_times()[:2]))

    def memory_mb(self) -> float:
        """MiB over all its processes: PSS, which counts a shared page once, or RSS on a system without it."""
        if sys.platform == "linux":
            return _total(self.process, lambda each: each.memory_full_info().pss) / 2**20
        return _total(self.process, lambda each: each.memory_info().rss) / 2**20

    def call(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        return _call(self.port, path, body)


def _call(port: int, path: str, body: bytes | None = None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        return reply.status, reply.read()


def _family(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _total(process: psutil.Process, read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for each in _family(process):
        with suppress(psutil.NoSuchProcess):
            total += read(each)
    return total


def _wait_for_workers(server: Server) -> None:
    """The first worker answers while the others still load. All are ready once none of them is busy."""
    deadline = time.monotonic() + 60
    while len(_family(server.process)) > 1 and time.monotonic() < deadline:
        before = server.cpu_seconds()
        time.sleep(0.2)
        running = _total(
            server.process, lambda each: each.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        )
        if not running and server.cpu_seconds() - before < 0.025:
            return


@contextmanager
def running(command: Sequence[str], ready: str = "/readyz", env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Start a program that prints its loopback address, and wait for a 200 from `ready`. It ends with the block."""
    with tempfile.TemporaryDirectory(prefix="coldrank-bench-") as folder, open(Path(folder, "log"), "wb") as output:
        started, log = time.monotonic(), Path(output.name)
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)
        process = psutil.Process(child.pid)
        try:
            while True:
                ended, said = child.poll() is not None, log.read_text(errors="replace")
                if ended or time.monotonic() > started + _START_SECONDS:
                    last = (said.strip().splitlines() or ["it said nothing"])[-1]
                    raise ColdrankError(f"the server did not start: {re.sub('^[Ee]rror: ', '', last)}")
                with suppress(OSError, http.client.HTTPException):
                    if (address := _ADDRESS.search(said)) and _call(int(address[1]), ready)[0] == 200:
                        server = Server(process, int(address[1]), time.monotonic() - started)
                        break
                time.sleep(0.03)
            _wait_for_workers(server)
            yield server
        finally:
            family = _family(process)
            try:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_STOP_SECONDS)
            finally:
                for each in family:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                child.wait()


def serving(
    bundle: Path, options: Sequence[str] = (), env: Mapping[str, str] | None = None, command: str = "serve"
) -> AbstractContextManager[Server]:
    """`coldrank serve`, or `coldrank cluster`, with these flags, on a free port."""
    flags = [*options, "--host", LOOPBACK, "--port", "0"]
    return running([*COLDRANK, command, *flags, "--", str(bundle)], env=env)
