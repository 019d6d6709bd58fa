"""The model that is being served, kept up with the live state and with a MODELS folder."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import ColdrankError, StateError, StoreError
from coldrank.live.features import LiveFeatures
from coldrank.live.pacing import paced
from coldrank.live.siblings import Siblings
from coldrank.live.store import Store
from coldrank.ranker import Ranker, Ranking
from coldrank.request import ScoreRequest
from coldrank.version import Version

log = logging.getLogger("coldrank")
_WAIT_SECONDS = 0.2
_RETRY_SECONDS = 60  # before a refused version is tried again unchanged


class Serving:
    """`version` is replaced in one step, so whoever reads it once is answered by exactly one model."""

    def __init__(self, path: Path, load: Callable[[Path], Ranker], store: Store | None) -> None:
        self._load, self.store = load, store
        self._swapping = threading.Lock()
        self._siblings: Siblings | None = None
        if store and not path.exists():  # the learner may start second
            log.warning("%s does not exist. Waiting for `coldrank learn` to make it", path)
            while not path.exists():
                time.sleep(_WAIT_SECONDS)
        awaited = store is not None and ModelRegistry.is_free(path)  # a learner is about to fill it
        self.registry = ModelRegistry.create(path) if awaited or ModelRegistry.is_at(path) else None
        self.refused: dict[int, tuple[int, float]] = {}  # by number: what its files were like, and when
        self._retired: Version | None = None
        self._number = 0
        if self.registry is None:
            self.version = Version(load(path), store)
            return
        if not self.registry.numbers():
            log.info("Waiting for the first version in %s", path)
            while not self.registry.numbers():
                time.sleep(_WAIT_SECONDS)
        self.follow_models()
        if not self._number:
            raise StoreError(f"no version in {path} can be served")

    def latest(self) -> LiveFeatures:
        """Once it returns, no request to this worker lacks an earlier write, even across a swap."""
        with self._swapping:
            return self.version.latest()

    def rank(self, request: ScoreRequest, deadline: float | None = None) -> Ranking:
        if self._siblings:
            self._siblings.catch_up_if_overdue()
        return self.version.rank(request, deadline)

    def join(self, folder: Path) -> None:
        """Become one of the workers that meet in this folder."""
        if self.store:
            self._siblings = Siblings(folder, self.latest)
            self.latest()

    def show(self) -> None:
        """`latest`, on every worker."""
        with self._siblings.catching_up() if self._siblings else nullcontext():
            self.latest()

    def follow_models(self) -> None:
        """Load and warm the preferred version beside the served one, and then swap."""
        self._retired = None  # so it is freed by this thread, and not by a request's
        if self.registry is None:
            return
        numbers = self.registry.preferred()
        self.refused = {number: mark for number, mark in self.refused.items() if number in numbers}
        for number in numbers:
            if number == self._number:
                return
            path = self.registry.folder(number)
            files, (tried, when) = _fingerprint(path), self.refused.get(number, (None, 0.0))
            if files == tried and time.monotonic() < when + _RETRY_SECONDS:
                continue
            if self.store:
                self.store.head()  # in an outage, fail before the work of loading
            try:
                with paced() if self._number else nullcontext():
                    ranker = self._load(path)
                version = Version(ranker, self.store)
            except StateError:  # no fault of this version's
                raise
            except Exception as error:  # whatever is wrong with it, the old one goes on
                self.refused = self.refused | {number: (files, time.monotonic())}
                log.error("Refused version %d: %s", number, error, exc_info=not isinstance(error, ColdrankError))
                continue
            previous = self.version if self._number else None
            with self._swapping:
                if self.store:
                    version.latest()
                self.version, self._number, self._retired = version, number, previous
            if previous:
                log.info("Swapped to version %d, model %s", number, version.ranker.version)
            self.refused = {other: mark for other, mark in self.refused.items() if other != number}
            return


def _fingerprint(path: Path) -> int:
    try:
        return hash(tuple((file, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in sorted(path.rglob("*"))))
    except OSError:
        return 0
