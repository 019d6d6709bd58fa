"""The weights behind each published version, kept so that the learner can go back to one that is rolled back to."""

import shutil
from pathlib import Path

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.spec import Strict
from coldrank_training.checkpoint import Checkpoint
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.state import MODEL_PARTS
from coldrank_training.run import Run


class _Record(Strict):
    learner: str  # the run and the store that it followed
    model: str  # the version's id


class PublishedWeights:
    """A bundle holds only fp16 graphs, which cannot be trained further."""

    def __init__(self, registry: ModelRegistry, learner: str) -> None:
        self._registry, self._learner, self._home = registry, learner, registry.path / ".weights"

    def _path(self, number: int) -> Path:
        return self._home / self._registry.folder(number).name

    def save(self, number: int, version: str, model: OnlineModel) -> None:
        Checkpoint.save(self._path(number), _Record(learner=self._learner, model=version), model.state())
        for path in set(self._home.iterdir()) - set(map(self._path, self._registry.numbers())):
            shutil.rmtree(path, ignore_errors=True)

    def model_at(self, number: int, run: Run, learning_rate: float) -> OnlineModel:
        """That of the last version up to this one that this learner made, or else the run's."""
        for earlier in reversed(self._registry.numbers()):
            if earlier <= number and self._path(earlier).exists():
                saved, bundle = Checkpoint(self._path(earlier)), Bundle(self._registry.folder(earlier))
                if saved.record(_Record) == _Record(learner=self._learner, model=bundle.version):
                    parts = saved.parts(*MODEL_PARTS)
                    return OnlineModel(run.summary.model, bundle.snapshot.encoder, parts, learning_rate)
        return OnlineModel.of(run, learning_rate)
