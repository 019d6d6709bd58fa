"""A bounded queue in front of scoring, which refuses at once the work that it could not finish in time."""

import asyncio
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from coldrank.errors import OverloadError

Result = TypeVar("Result")
_FIXED_COST = 200  # a request's overhead, in candidates
_HEADROOM = 0.5  # the share of a deadline that queueing and scoring may be expected to take
_MEMORY = 0.95  # per finished request


class Scheduler:
    """Its counters belong to the event loop's thread."""

    def __init__(self, threads: int, max_queue: int) -> None:
        self._count, self._max_queue = threads, max_queue
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._loop_turn, self._turn_ended = asyncio.Lock(), 0.0
        self._admitted = self._backlog = 0  # requests, and their cost
        self._recent_seconds, self._recent_cost = 0.0, 1.0
        self._threads = [
            threading.Thread(target=self._serve, name="coldrank-score", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job  # or it would keep its request in memory until the next one came

    @property
    def is_idle(self) -> bool:
        return not self._admitted

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    async def run(self, work: Callable[[], Result], candidates: int, deadline: float, brief: bool = False) -> Result:
        """`deadline` is on `time.perf_counter`. With a thread free, only a past deadline refuses a request.

        `brief` work runs on the event loop itself, since handing it to a thread would cost a good part of it.
        """
        cost, threads = candidates + _FIXED_COST, 1 if brief else self._count
        if self._admitted >= threads:
            expected = (self._backlog / threads + cost) * self._recent_seconds / self._recent_cost
            if self._admitted >= self._count + self._max_queue:
                raise OverloadError("the queue is full")
            if expected > _HEADROOM * (deadline - time.perf_counter()):
                raise OverloadError("the queue is too long to answer within the deadline")
        self._admitted += 1
        self._backlog += cost
        if not brief:
            return await self._on_a_thread(work, cost, deadline)
        seconds, admitted_at = None, time.perf_counter()
        try:
            async with self._loop_turn:
                await asyncio.sleep(0)  # so that requests which have arrived join the queue, or are refused, first
                result, _ = _timed(work, deadline)
                # A turn also takes as long as the loop spends on other requests, which in an overload is most of it.
                started, self._turn_ended = max(admitted_at, self._turn_ended), time.perf_counter()
                seconds = self._turn_ended - started
                return result
        finally:
            self._finished(cost, seconds)

    def _finished(self, cost: int, seconds: float | None) -> None:
        self._admitted -= 1
        self._backlog -= cost
        if seconds is not None:
            self._recent_seconds = self._recent_seconds * _MEMORY + seconds
            self._recent_cost = self._recent_cost * _MEMORY + cost

    def _on_a_thread(self, work: Callable[[], Result], cost: int, deadline: float) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()

        def finish(settle: Callable[[Any], None], outcome: Any, seconds: float | None) -> None:
            self._finished(cost, seconds)
            if not future.done():
                settle(outcome)

        def job() -> None:
            try:
                result, seconds = _timed(work, deadline)
            except Exception as error:
                loop.call_soon_threadsafe(finish, future.set_exception, error, None)
            else:
                loop.call_soon_threadsafe(finish, future.set_result, result, seconds)

        self._jobs.put(job)
        return future


def _timed(work: Callable[[], Result], deadline: float) -> tuple[Result, float]:
    started = time.perf_counter()
    if started > deadline:
        raise OverloadError("the deadline passed before scoring could start")
    return work(), time.perf_counter() - started
