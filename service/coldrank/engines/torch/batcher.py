"""Batching without a timer: a batch is whatever arrived while the last one ran."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Batcher(Generic[Job, Result]):
    """It has no thread. A caller that finds `work` free runs it, for itself and for all who wait, oldest first."""

    def __init__(self, work: Callable[[list[Job]], list[Result]], most: int) -> None:
        self._work, self._most = work, most
        self._waiting: deque[tuple[Job, Future[Result]]] = deque()
        self._changed = threading.Condition()
        self._busy = False

    def __len__(self) -> int:
        """The jobs that wait."""
        return len(self._waiting)

    def run(self, jobs: list[Job]) -> list[Result]:
        """`jobs` is not empty."""
        futures: list[Future[Result]] = [Future() for _ in jobs]
        with self._changed:
            self._waiting.extend(zip(jobs, futures, strict=True))
        while batch := self._take(futures[-1]):
            try:
                for (_, future), result in zip(batch, self._work([job for job, _ in batch]), strict=True):
                    future.set_result(result)
            except BaseException as error:  # every caller with a job in this batch raises it
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            finally:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()
        return [future.result() for future in futures]

    def _take(self, last: Future[Result]) -> list[tuple[Job, Future[Result]]]:
        """The next batch for this thread to run, or none once its `last` job is done."""
        with self._changed:
            self._changed.wait_for(lambda: last.done() or not self._busy)
            if last.done():
                return []
            self._busy = True
            return [self._waiting.popleft() for _ in range(min(self._most, len(self._waiting)))]
