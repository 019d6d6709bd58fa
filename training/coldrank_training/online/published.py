"""The learner's view of the MODELS folder: the versions in service, and the weights behind those that it published."""

import shutil
from contextlib import suppress
from pathlib import Path

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.delta import Base
from coldrank.bundle.folder import Folder
from coldrank.bundle.registry import ModelRegistry
from coldrank.errors import StoreError
from coldrank.spec import Strict
from coldrank_training.checkpoint import Checkpoint
from coldrank_training.online.online_model import CHANGED_PARTS, PARTS, OnlineModel, with_changes
from coldrank_training.run import Run


class OpenVersions:
    """Opening a version reads every byte of it, so each is opened once, for as long as its number stands for it."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._open: dict[int, Bundle] = {}

    def get(self, number: int) -> Bundle | None:
        """None if it is gone or damaged."""
        numbers = self._registry.numbers()
        self._open = {other: bundle for other, bundle in self._open.items() if other in numbers}
        with suppress(StoreError, OSError):
            if number in numbers:
                folder = Folder(self._registry.folder(number), BUNDLE, verify=False)
                if number not in self._open or self._open[number].version != folder.id:
                    base = Base.of(folder)
                    self._open[number] = Bundle(folder.path, base=self.get(base.number) if base else None)
                return self._open[number]
        return None

    def current(self) -> Bundle | None:
        """As `ModelRegistry.current`."""
        return next(filter(None, map(self.get, self._registry.preferred())), None)

    def in_service(self) -> list[Bundle]:
        """This also lets go of the other deltas, each of which may hold a copy of the large tables."""
        found = list(filter(None, [self.current(), *map(self.get, self._registry.in_service())]))
        self._open = {number: each for number, each in self._open.items() if each in found or not each.delta}
        return found


class _Record(Strict):
    learner: str  # the run and the store that it followed
    model: str  # the version's id


class PublishedWeights:
    """What the learner goes back to after a rollback. A bundle holds only fp16 graphs, which cannot be trained."""

    def __init__(self, registry: ModelRegistry, learner: str) -> None:
        self._registry, self._learner, self._home = registry, learner, registry.workspace / ".weights"

    def _path(self, number: int) -> Path:
        return self._home / self._registry.name(number)

    def save(self, number: int, bundle: Bundle, model: OnlineModel) -> None:
        """For a delta, only what has changed since its base."""
        record = _Record(learner=self._learner, model=bundle.version)
        Checkpoint.save(self._path(number), record, model.changes() if bundle.delta else model.state())
        for path in set(self._home.iterdir()) - set(map(self._path, self._registry.numbers())):
            shutil.rmtree(path, ignore_errors=True)

    def _saved(self, number: int, version: str) -> Checkpoint | None:
        saved = Checkpoint(self._path(number)) if self._path(number).exists() else None
        return saved if saved and saved.record(_Record) == _Record(learner=self._learner, model=version) else None

    def model_at(self, number: int, run: Run, learning_rate: float) -> OnlineModel:
        """That of the last version up to this one that this learner made, or else the run's."""
        for earlier in reversed(self._registry.numbers()):
            if earlier > number or not self._path(earlier).exists():
                continue
            bundle = Bundle(self._registry.folder(earlier))
            saved, base = self._saved(earlier, bundle.version), Base.of(bundle.folder)
            if saved and (full := self._saved(base.number, base.id) if base else saved):
                parts = full.parts(*PARTS)
                parts = with_changes(parts, saved.parts(*CHANGED_PARTS)) if base else parts
                return OnlineModel(run.summary.model, bundle.snapshot.encoder, parts, learning_rate)
        return OnlineModel.of(run, learning_rate)
