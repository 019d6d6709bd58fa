"""The steps that `coldrank train` and `coldrank.fit` share: from a spec to a trained run and its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from coldrank.spec import Spec
from coldrank_training import stages
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import Dataset
from coldrank_training.fitting.encoded import features_for
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.refit import refit
from coldrank_training.report.page import REPORT, render
from coldrank_training.run import Run
from coldrank_training.warm_start import continued_spec, warm_start


@dataclass(frozen=True)
class Training:
    spec: Spec
    dataset: Dataset
    model: str
    features: list[str]
    earlier: Run | None  # that it starts from. The dataset then has only the rows which that run lacks

    @classmethod
    def read(cls, spec: Spec, root: Path, model: str | None, earlier: Run | None) -> Self:
        """The spec's paths are relative to `root`."""
        if earlier is None:
            features = features_for(model := model or "cold", spec)
            return cls(spec, load_dataset(spec, root), model, features, None)
        spec = continued_spec(spec, earlier, model)
        dataset = load_dataset(spec, root, earlier.snapshot, earlier.sample)
        return cls(spec, dataset, earlier.summary.model, list(earlier.snapshot.encoder.features), earlier)

    def runs(self, device: torch.device, trainer: Trainer, *, quick: bool) -> tuple[Run, Run]:
        """The run that was measured, and the final one, which has learned the held-out rows too."""
        if self.earlier:
            return warm_start(self.spec, self.earlier, self.dataset, device, trainer)
        recipe = Recipe(self.spec, self.dataset, device, trainer)
        measured = recipe.train(self.model, quick=quick)
        trainer.bar.begin(stages.REFITTING)
        return measured, refit(recipe, measured)


def report_of(measured: Run, final: Run) -> dict[str, str]:
    """The further files of the final run's folder."""
    return {REPORT: render(measured, refit=final.summary.refit)}
