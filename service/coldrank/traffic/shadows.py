"""Scoring a sample of the answered requests again, with the versions that are shadows."""

import logging
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np

from coldrank.errors import ColdrankError, RequestError
from coldrank.ranker import Ranking
from coldrank.request import ScoreRequest
from coldrank.traffic.routing import Route
from coldrank.traffic.usage import Stint

log = logging.getLogger("coldrank")
TOP = 10  # items of a reply that are compared
_REST_PER_WORK = 9  # so that shadows work for at most a tenth of the time
_DEADLINE_SECONDS = 10


class Recorder(Protocol):
    def answered(self, stint: Stint, ranking: Ranking, compared: int = 0, agreed: int = 0) -> None: ...

    def failed(self, stint: Stint) -> None: ...

    def skipped(self, stint: Stint) -> None: ...


class Shadows:
    """They have a thread of their own, and no queue: a request that finds them at work or at rest is skipped."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._is_free = recorder, True
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._logged: set[Stint] = set()
        self._thread = threading.Thread(target=self._serve, name="coldrank-shadow", daemon=True)

    def offer(self, shadows: list[Route], request: ScoreRequest, served: Ranking, *, has_room: bool) -> None:
        """Call it from one thread, once the reply has been sent. It never waits."""
        if has_room and self._is_free:
            self._is_free = False
            if not self._thread.is_alive():
                self._thread.start()
            self._jobs.put(lambda: self._score(shadows, request, served))
            return
        for shadow in shadows:
            if shadow.stint:
                self._recorder.skipped(shadow.stint)

    def _serve(self) -> None:
        while True:
            job, started = self._jobs.get(), time.perf_counter()
            job()
            del job  # or it would keep its request and its versions in memory
            time.sleep(_REST_PER_WORK * (time.perf_counter() - started))
            self._is_free = True

    def _score(self, shadows: list[Route], request: ScoreRequest, served: Ranking) -> None:
        for shadow in shadows:
            if not (stint := shadow.stint):
                continue
            try:
                if shadow.version.live:
                    shadow.version.latest()
                ranking = shadow.version.rank(shadow.adapted(request), time.perf_counter() + _DEADLINE_SECONDS)
                best, own = _best(request, served), _best(request, ranking)
                self._recorder.answered(stint, ranking, len(best), len(best & own))
            except Exception as error:  # whatever a shadow does, the server goes on
                self._recorder.failed(stint)
                if stint not in self._logged:
                    self._logged.add(stint)
                    _log_failure(stint.number, error)


def _log_failure(number: int, error: Exception) -> None:
    """A refusal's own words would quote the request."""
    cause = f"it refuses `{error.field}`" if isinstance(error, RequestError) else error
    log.warning(
        "Shadow version %d failed on a request: %s", number, cause, exc_info=not isinstance(error, ColdrankError)
    )


def _best(request: ScoreRequest, ranking: Ranking) -> set[Any]:
    """With `top_k`, a reply is in order already."""
    order = np.arange(len(ranking.items)) if request.top_k else np.argsort(-ranking.scores, kind="stable")
    return {ranking.items[at] for at in order[:TOP].tolist()}
