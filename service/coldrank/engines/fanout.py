"""Spreading one request's sub-batches over the cores that are idle."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_WORTH_A_THREAD = 0.002  # seconds of work


class Fanout:
    """The calling thread always works. Others join in only while fewer than `threads` are busy, and only for enough
    work, since waking a thread with a cold cache costs as much as scoring hundreds of candidates."""

    def __init__(self, threads: int, most: int) -> None:
        self._threads, self._most = threads, most
        self._busy = 0
        self._seconds_each = _WORTH_A_THREAD  # per candidate, lately
        self._lock = threading.Lock()
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1), "coldrank-sub-batch")

    def run(self, work: Callable[[slice], None], count: int) -> None:
        """Call `work` on even slices of `range(count)`, none longer than `most`."""
        pieces = -(-count // self._most)
        size = -(-count // pieces)
        waiting = deque(slice(start, start + size) for start in range(0, count, size))

        def drain() -> None:
            while True:
                try:
                    piece = waiting.popleft()
                except IndexError:
                    return
                started = time.perf_counter()
                work(piece)
                if pieces > 1:  # a lone piece is mostly overhead
                    self._seconds_each = min((time.perf_counter() - started) / size, 1.1 * self._seconds_each)

        wanted = min(len(waiting), int(count * self._seconds_each / _WORTH_A_THREAD))
        with self._lock:
            extra = max(min(self._threads - self._busy, wanted) - 1, 0)
            self._busy += 1 + extra
        try:
            helpers = [self._helpers.submit(drain) for _ in range(extra)]
            drain()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        finally:
            with self._lock:
                self._busy -= 1 + extra

    def close(self) -> None:
        self._helpers.shutdown()
