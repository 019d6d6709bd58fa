"""The models that are being served, kept up with the live state and with a MODELS folder."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

from coldrank.bundle.folder import MANIFEST
from coldrank.bundle.listing import Listing
from coldrank.bundle.registry import Location, ModelRegistry, storage_at
from coldrank.errors import ColdrankError, StateError, StoreError
from coldrank.live.features import LiveFeatures
from coldrank.live.others import OtherVersions
from coldrank.live.siblings import Siblings
from coldrank.live.store import Store
from coldrank.ranker import Ranker
from coldrank.s3 import described, is_s3
from coldrank.spec import Strict
from coldrank.traffic.routing import Routing
from coldrank.version import Version

log = logging.getLogger("coldrank")
_RETRY_SECONDS = 60  # before a refused version is tried again unchanged


class Served(Strict):
    """What a server's workers are serving. A worker that starts later begins with it, whatever became of the source."""

    number: int  # of the main version in the MODELS folder, or 0 for a plain bundle
    files: dict[int, Path]  # each version's private copy
    listing: Listing

    @classmethod
    def read(cls, record: Path) -> Self:
        return cls.model_validate_json(record.read_bytes())

    def write(self, record: Path) -> None:
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(self.model_dump_json(), encoding="utf-8")
        draft.replace(record)


class Serving:
    """`routing` is replaced in one step, so whoever reads it once is answered by exactly one model."""

    def __init__(
        self, location: Location, load: Callable[[Path], Ranker], store: Store | None, record: Path | None = None
    ) -> None:
        """`record` is the file in which the workers of one server keep their `Served`."""
        self._location, self._load, self.store, self._record = described(location), load, store, record
        self.poll_seconds = storage_at(location).poll_seconds
        self._swapping = threading.Lock()
        self._siblings: Siblings | None = None
        self.refused: dict[int, tuple[int, float]] = {}  # by number: what its files were like, and when
        self._versions: dict[int, Version] = {}  # those that are loaded, by number
        self._retired: dict[int, Version] = {}
        self._superseded: set[int] | None = None  # the versions before the served one, as of the last look
        self._deleted = False  # whether the served version has been missing from the folder
        served = Served.read(record) if record else None
        if served and (served.files[served.number] / MANIFEST).exists():
            self._resume(served)
        elif registry := self._wait_for_models():
            self._swap(registry, listing := registry.listing(), listing.preferred())
            if not self._versions:
                raise StoreError(f"no version in {self._location} can be served")
        else:
            self._use(0, {0: self._open(Path(location))}, Listing())

    def _resume(self, served: Served) -> None:
        """Begin with what the other workers serve. Only the main version has to load."""
        versions = {served.number: self._open(served.files[served.number])}
        for number, copy in served.files.items():
            if number not in versions and (copy / MANIFEST).exists():
                with self._refusing(number, _fingerprint(copy)):
                    versions[number] = self._open(copy)
        self._use(served.number, versions, served.listing)

    def _wait_for_models(self) -> ModelRegistry | None:
        """None for a plain bundle. For a MODELS folder, this returns once it has a version."""
        location = self._location
        if self.store and not is_s3(location) and not os.path.exists(location):  # the learner may start second
            log.warning("%s does not exist. Waiting for `coldrank learn` to make it", location)
            while not os.path.exists(location):
                time.sleep(self.poll_seconds)
        if is_s3(location):  # a server writes nothing there, so it needs no right to
            if self.store and ModelRegistry.is_free(location):
                log.warning("%s is empty. Waiting for `coldrank learn` to publish there", location)
                while ModelRegistry.is_free(location):
                    time.sleep(self.poll_seconds)
            registry = ModelRegistry(location)
        elif ModelRegistry.is_at(location) or (self.store and ModelRegistry.is_free(location)):
            registry = ModelRegistry.create(location)
        else:
            return None
        if not registry.numbers():
            log.info("Waiting for the first version in %s", location)
            while not registry.numbers():
                time.sleep(self.poll_seconds)
        return registry

    @property
    def version(self) -> Version:
        """The served version or, in a split, the control. Writes are read with its spec."""
        return self.routing.main.version

    def versions(self) -> list[Version]:
        """All that are loaded."""
        return list(self._versions.values())

    @property
    def follows_models(self) -> bool:
        return self.routing.number > 0

    @property
    def served(self) -> Served:
        routing = self.routing
        files = {number: version.ranker.bundle.folder.path for number, version in routing.versions.items()}
        return Served(number=routing.number, files=files, listing=routing.listing)

    def latest(self) -> LiveFeatures:
        """The main version's. Once it returns, no request to this worker lacks an earlier write, even across a swap."""
        with self._swapping:
            main, *others = self.routing.answering()
            for version in others:
                version.latest()
            return main.latest()

    def others(self) -> OtherVersions:
        """Those of a split or a shadow, without the main one."""
        routing = self.routing
        versions = [version for number, version in routing.versions.items() if number != routing.number]
        return OtherVersions(routing.main.foreign, [(each.ranker.bundle.spec, each.latest) for each in versions])

    def poll_state(self) -> None:
        """Take in what other servers have written. Shadows take in every write here, so no write waits for them."""
        routing = self.routing
        for version in (*routing.answering(), *(shadow.version for shadow in routing.shadows)):
            version.latest()

    def catch_up_if_overdue(self) -> None:
        """Call it before scoring."""
        if self._siblings:
            self._siblings.catch_up_if_overdue()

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
        """Load and warm the versions that the folder asks for beside the served ones, and then swap."""
        if self._retired:
            self._retired = {}  # so they are freed by this thread, and not by a request's
            gc.collect()  # the traceback of a refused request holds its version in a cycle
        if not self.follows_models:
            return
        try:
            registry = ModelRegistry(self._location)
        except StoreError:
            if not ModelRegistry.is_at(self._location):  # if the folder is made again, all its versions are new
                self._superseded, self._deleted = set(), True
            raise
        listing = registry.as_opened
        self.refused = {number: mark for number, mark in self.refused.items() if number in listing.numbers}
        self._swap(registry, listing, self._successors(listing))

    def _successors(self, listing: Listing) -> list[int]:
        """The versions that should replace the main one, best first. Deleting that one is no reason to go back."""
        served, numbers, chosen = self.routing.number, listing.preferred(), listing.chosen
        self._deleted |= served not in listing.numbers
        if self._superseded is None or not self._deleted:
            self._superseded = {number for number in numbers if number < served}
        if not self._deleted:
            return numbers[: numbers.index(served)] if served in numbers else numbers
        self._superseded &= set(numbers)  # a number that comes back is a new version
        if served in chosen:
            return [served] if served in numbers else []
        return [number for number in numbers if number in chosen or number not in self._superseded]

    def _swap(self, registry: ModelRegistry, listing: Listing, successors: list[int]) -> None:
        """To the first of these versions that loads, and to the split and the shadows of the listing."""
        before = self.routing if self._versions else None
        loaded = {} if self._deleted else self._versions  # after a deletion, a number may be another version's
        number, versions = (before.number, {before.number: self.version}) if before else (0, {})
        for successor in successors:
            if version := loaded.get(successor) or self._try(registry, successor):
                number, versions = successor, {successor: version}
                self._superseded, self._deleted = None, False
                break
        else:
            loaded = self._versions
        if not versions:
            return
        for other in (*(listing.chosen if listing.split else ()), *listing.shadows):
            if other not in versions and (version := loaded.get(other) or self._try(registry, other)):
                versions[other] = version
        if before and (number, versions, listing) == (before.number, before.versions, before.listing):
            return
        self._use(number, versions, listing)
        if before and self.version is not before.main.version:
            log.info("Swapped to version %d, model %s", number, self.version.ranker.version)
        if listing.compared() != (before.listing.compared() if before else ""):
            log.info(f"Comparing {listing.compared()}" if listing.compared() else "The comparison has ended")
        if self._record:
            self.served.write(self._record)

    def _use(self, number: int, versions: dict[int, Version], listing: Listing) -> None:
        routing = Routing(number, versions, listing)
        with self._swapping:
            for version in routing.answering() if self.store else ():
                version.latest()
            self.routing, self._versions, self._retired = routing, versions, self._versions

    def _try(self, registry: ModelRegistry, number: int) -> Version | None:
        """None if the version is refused."""
        files = _fingerprint(registry.path / registry.name(number))
        tried, when = self.refused.get(number, (None, 0.0))
        if files == tried and time.monotonic() < when + _RETRY_SECONDS:
            return None
        if self.store:
            self.store.head()  # in an outage, fail before the work of loading
        with self._refusing(number, files):
            return self._open(registry.folder(number))
        return None

    @contextmanager
    def _refusing(self, number: int, files: int) -> Iterator[None]:
        """If the block fails to load a version, whose files have this fingerprint, that is noted and not raised."""
        try:
            yield
        except StateError:  # no fault of this version's
            raise
        except Exception as error:  # whatever is wrong with it, the others go on
            self.refused = self.refused | {number: (files, time.monotonic())}
            log.error("Refused version %d: %s", number, error, exc_info=not isinstance(error, ColdrankError))
        else:
            self.refused = {other: mark for other, mark in self.refused.items() if other != number}

    def _open(self, path: Path) -> Version:
        return Version(self._load(path), self.store, self.versions())


def _fingerprint(path: Path) -> int:
    try:
        return hash(tuple((file, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in sorted(path.rglob("*"))))
    except OSError:
        return 0
