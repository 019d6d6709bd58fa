"""The load generator: one thread, raw sockets and requests that are encoded beforehand.

It may share its cores with the server, so it has to be light. It waits in `select`, which takes microseconds, because
the timers of asyncio and uvloop are only good to a millisecond.
"""

import math
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from httptools import HttpParserError, HttpResponseParser

from coldrank.features.values import Array

LOOPBACK = "127.0.0.1"
MAX_CONNECTIONS = 256  # once all are busy, a request waits for one, and that wait counts
_STALE_SECONDS = 2  # servers close idle connections, some after as little as 5 s


def encode_posts(path: str, bodies: Sequence[bytes]) -> list[bytes]:
    head = f"POST {path} HTTP/1.1\r\nHost: {LOOPBACK}\r\nContent-Type: application/json\r\n".encode()
    return [b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body) for body in bodies]


def poisson(qps: float, count: int) -> Array:
    """Arrival times in seconds. The last is at exactly `count / qps`, so a short run offers the load that it claims."""
    times = np.random.default_rng(0).exponential(size=count).cumsum()
    return np.asarray(times * (count / qps / times[-1]))


@dataclass(frozen=True)
class Trace:
    """One run. The arrays have an entry per request that was offered."""

    latency: Array  # seconds from when it was due to the end of a 200; infinite for any other outcome
    lag: Array  # the seconds of that which passed before the generator noticed that it was due
    seconds: float
    generator_cpu: float  # share of one core
    failures: dict[int, str]  # by request, in the order in which they failed: the status and the reply, or the error

    @property
    def failure(self) -> str:
        """The first, if there was any."""
        return next(iter(self.failures.values()), "")


class _Connection:
    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection((LOOPBACK, port), timeout=5)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self._parser = HttpResponseParser(self)
        self.request, self.idle_since = 0, 0.0
        self.unsent = memoryview(b"")
        self.status, self.body, self.reusable = 0, b"", True

    def on_body(self, body: bytes) -> None:
        self.body = body

    def on_message_complete(self) -> None:
        self.status, self.reusable = self._parser.get_status_code(), self._parser.should_keep_alive()

    def write(self) -> None:
        self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def read(self) -> None:
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed the connection")
        self._parser.feed_data(data)


class _Run:
    """A pool of keep-alive connections that grows on demand, as a real client's does."""

    def __init__(self, port: int, posts: Sequence[bytes], limit: float) -> None:
        self._port, self._posts, self._limit = port, posts, limit
        self._idle: deque[_Connection] = deque()
        self._waiting: deque[int] = deque()
        self._busy: dict[socket.socket, _Connection] = {}
        self._writing: set[socket.socket] = set()
        self._due: list[float] = []
        self._lag: list[float] = []
        self._latency: list[float] = []
        self._failures: dict[int, str] = {}
        self.open = self.misses = 0  # requests
        self.started, self._cpu = time.perf_counter(), time.thread_time()

    def offer(self, due: float, now: float) -> None:
        self._waiting.append(len(self._due))
        self._due.append(due)
        self._lag.append(now - due)
        self._latency.append(math.inf)
        self.open += 1

    def step(self, until: float) -> None:
        """Send what is waiting, then handle what happens first, if that is before `until`."""
        while self._waiting and len(self._busy) < MAX_CONNECTIONS:
            self._send(self._waiting.popleft())
        wait = max(until - time.perf_counter(), 0)
        if not self._busy:
            time.sleep(min(wait, 0.01))
            return
        readable, writable, _ = select.select(self._busy, self._writing, (), wait)
        for ready in {*readable, *writable}:
            self._advance(self._busy[ready], ready in readable)

    def _send(self, request: int) -> None:
        while self._idle and time.perf_counter() - self._idle[0].idle_since > _STALE_SECONDS:
            self._idle.popleft().socket.close()
        try:
            connection = self._idle.popleft() if self._idle else _Connection(self._port)
        except OSError as error:
            self._settle(request, str(error))
            return
        connection.request, connection.status, connection.body = request, 0, b""
        connection.unsent = memoryview(self._posts[request % len(self._posts)])
        self._busy[connection.socket] = connection
        self._advance(connection, False)

    def _advance(self, connection: _Connection, readable: bool) -> None:
        try:
            connection.read() if readable else connection.write()
        except BlockingIOError:
            pass
        except (OSError, HttpParserError) as error:
            connection.reusable = False
            self._release(connection, str(error) or type(error).__name__)
            return
        if connection.status == 200:
            self._release(connection, "")
        elif connection.status:
            self._release(connection, f"HTTP {connection.status} {connection.body[:300].decode(errors='replace')}")
        else:
            (self._writing.add if connection.unsent else self._writing.discard)(connection.socket)

    def _release(self, connection: _Connection, failure: str) -> None:
        self._settle(connection.request, failure)
        del self._busy[connection.socket]
        self._writing.discard(connection.socket)
        if connection.reusable and not connection.unsent:
            connection.idle_since = time.perf_counter()
            self._idle.append(connection)
        else:
            connection.socket.close()

    def _settle(self, request: int, failure: str) -> None:
        if failure:
            self._failures[request] = failure
        else:
            self._latency[request] = time.perf_counter() - self._due[request]
        self.open -= 1
        self.misses += self._latency[request] > self._limit

    def finish(self, patience: float) -> Trace:
        deadline = time.perf_counter() + patience
        while self.open and time.perf_counter() < deadline:
            self.step(deadline)
        seconds, cpu = time.perf_counter() - self.started, time.thread_time() - self._cpu
        unanswered = [*(connection.request for connection in self._busy.values()), *self._waiting]
        failures = self._failures | dict.fromkeys(unanswered, f"no answer within {patience:g} s")
        return Trace(np.array(self._latency), np.array(self._lag), seconds, cpu / seconds, failures)

    def close(self) -> None:
        for connection in (*self._idle, *self._busy.values()):
            connection.socket.close()


def open_loop(port: int, posts: Sequence[bytes], arrivals: Array, limit: float, give_up: float = math.inf) -> Trace:
    """Offer a request at each of `arrivals`, whatever the server does, or until more than `give_up` have missed."""
    times = deque(arrivals.tolist())
    with closing(_Run(port, posts, limit)) as run:
        while times and run.misses <= give_up:
            now = time.perf_counter()
            while times and run.started + times[0] <= now:
                run.offer(run.started + times.popleft(), now)
            run.step(run.started + times[0] if times else 0)
        return run.finish(limit + 2)


def closed_loop(port: int, posts: Sequence[bytes], clients: int, seconds: float) -> Trace:
    """Each client sends its next request as soon as it has an answer, and sends at least one."""
    with closing(_Run(port, posts, math.inf)) as run:
        now = time.perf_counter()
        end = now + seconds
        while now <= end:
            for _ in range(clients - run.open):
                run.offer(now, now)
            run.step(end)
            now = time.perf_counter()
        return run.finish(30)
