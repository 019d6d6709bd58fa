"""The model that is being served, kept up with the live state and with a MODELS folder."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Self

from coldrank.bundle.folder import MANIFEST
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import ColdrankError, StateError, StoreError
from coldrank.live.features import LiveFeatures
from coldrank.live.siblings import Siblings
from coldrank.live.store import Store
from coldrank.ranker import Ranker, Ranking
from coldrank.request import ScoreRequest
from coldrank.spec import Strict
from coldrank.version import Version

log = logging.getLogger("coldrank")
_WAIT_SECONDS = 0.2
_RETRY_SECONDS = 60  # before a refused version is tried again unchanged
Rank = Callable[[ScoreRequest, float | None, int | None], Ranking]  # as `Serving.rank`


class Served(Strict):
    """What a server's workers are serving. A worker that starts later begins with it, whatever became of the source."""

    number: int  # in the MODELS folder, or 0 for a plain bundle
    files: Path  # the private copy

    @classmethod
    def read(cls, record: Path) -> Self:
        return cls.model_validate_json(record.read_bytes())

    def write(self, record: Path) -> None:
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(self.model_dump_json(), encoding="utf-8")
        draft.replace(record)


class Serving:
    """`version` is replaced in one step, so whoever reads it once is answered by exactly one model."""

    def __init__(
        self, path: Path, load: Callable[[Path], Ranker], store: Store | None, record: Path | None = None
    ) -> None:
        """`record` is the file in which the workers of one server keep their `Served`."""
        self._path, self._load, self.store, self._record = path, load, store, record
        self._swapping = threading.Lock()
        self._siblings: Siblings | None = None
        self.refused: dict[int, tuple[int, float]] = {}  # by number: what its files were like, and when
        self._retired: Version | None = None
        self._number = 0
        self._superseded: set[int] | None = None  # the versions before the served one, as of the last look
        self._deleted = False  # whether the served version has been missing from the folder
        served = Served.read(record) if record else None
        if served and (served.files / MANIFEST).exists():
            self.version, self._number = Version(load(served.files), store), served.number
        elif self._wait_for_models():
            self._swap_to_first(ModelRegistry(path).preferred())
            if not self._number:
                raise StoreError(f"no version in {path} can be served")
        else:
            self.version = Version(load(path), store)

    def _wait_for_models(self) -> bool:
        """Whether the path is a MODELS folder. If it is, this returns once it has a version."""
        path = self._path
        if self.store and not path.exists():  # the learner may start second
            log.warning("%s does not exist. Waiting for `coldrank learn` to make it", path)
            while not path.exists():
                time.sleep(_WAIT_SECONDS)
        awaited = self.store is not None and ModelRegistry.is_free(path)  # a learner is about to fill it
        if not awaited and not ModelRegistry.is_at(path):
            return False
        registry = ModelRegistry.create(path)
        if not registry.numbers():
            log.info("Waiting for the first version in %s", path)
            while not registry.numbers():
                time.sleep(_WAIT_SECONDS)
        return True

    @property
    def follows_models(self) -> bool:
        return self._number > 0

    @property
    def served(self) -> Served:
        return Served(number=self._number, files=self.version.ranker.bundle.folder.path)

    def latest(self) -> LiveFeatures:
        """Once it returns, no request to this worker lacks an earlier write, even across a swap."""
        with self._swapping:
            return self.version.latest()

    def rank(self, request: ScoreRequest, deadline: float | None = None, most_encoded: int | None = None) -> Ranking:
        if self._siblings:
            self._siblings.catch_up_if_overdue()
        return self.version.rank(request, deadline, most_encoded)

    def catalog_size(self) -> int:
        version = self.version
        return version.ranker.catalog_size(version.live)

    def select(self, request: ScoreRequest) -> tuple[int, Rank]:
        """The number of candidates of a request for all items, and a `rank` for them as they are at this moment."""
        if self._siblings:
            self._siblings.catch_up_if_overdue()
        version = self.version
        selection = version.ranker.select(request, live := version.live)

        def rank(request: ScoreRequest, deadline: float | None, most_encoded: int | None) -> Ranking:
            return version.ranker.rank(request, live, deadline, most_encoded, selection)  # `version` stays open

        return len(selection.places), rank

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
        if self.follows_models:
            self._swap_to_first(self._successors())

    def _successors(self) -> list[int]:
        """The versions that should replace the served one, best first. Deleting that one is no reason to go back."""
        if not ModelRegistry.is_at(self._path):  # if the folder is made again, all its versions are new
            self._superseded, self._deleted = set(), True
        registry = ModelRegistry(self._path)
        numbers, pinned = registry.preferred(), registry.pinned()
        self.refused = {number: mark for number, mark in self.refused.items() if number in numbers}
        self._deleted |= self._number not in numbers
        if self._superseded is None or not self._deleted:
            self._superseded = {number for number in numbers if number < self._number}
        if not self._deleted:
            return numbers[: numbers.index(self._number)]
        self._superseded &= set(numbers)  # a number that comes back is a new version
        return [
            number
            for number in numbers
            if number == pinned or (pinned != self._number and number not in self._superseded)
        ]

    def _swap_to_first(self, numbers: list[int]) -> None:
        """To the first of these versions that loads."""
        for number in numbers:
            path = ModelRegistry(self._path).folder(number)
            files, (tried, when) = _fingerprint(path), self.refused.get(number, (None, 0.0))
            if files == tried and time.monotonic() < when + _RETRY_SECONDS:
                continue
            if self.store:
                self.store.head()  # in an outage, fail before the work of loading
            try:
                version = Version(self._load(path), self.store)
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
            self._superseded, self._deleted = None, False
            if self._record:
                self.served.write(self._record)
            return


def _fingerprint(path: Path) -> int:
    try:
        return hash(tuple((file, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in sorted(path.rglob("*"))))
    except OSError:
        return 0
