"""The default recipe: find the regularisation, train a teacher, distil it, and keep what wins on validation rows."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from scipy.special import expit

from coldrank.bundle.card import Quality
from coldrank.errors import SpecError
from coldrank.spec import Spec
from coldrank_training.data.log import Dataset
from coldrank_training.examples.examples import Examples
from coldrank_training.fitting.distill import DistillationLoss, Teacher, recall
from coldrank_training.fitting.encoded import EncodedDataset, features_for
from coldrank_training.fitting.fit import Fit, Job, logits_of, validation_score
from coldrank_training.fitting.objectives import LabelLoss
from coldrank_training.fitting.popularity import popularity
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.metrics import Evaluator
from coldrank_training.models import MODELS, Network
from coldrank_training.models.din import behaviours
from coldrank_training.run import Run, Summary, Trial

DEFAULT_L2 = 20.0
_L2_STEP = 2.5
_L2_ROUNDS = 6
SLOW = 0.3
_DISTIL_EPOCHS = 3
_DISTIL_STEPS = 400  # at least, since a short log does not limit how many pairs there are to learn from
_LEAST_MEMBERS = 4
_TIE = 0.001  # of ensembles whose validation scores are this close, the largest is used, since it is the steadiest


@dataclass(frozen=True)
class Setting:
    l2: float
    ranker_share: float = 0.0  # the share of each target that comes from `train.teacher_column`
    lr_factor: float = 1.0


@dataclass
class Recipe:
    """One data set, and the fits made on it so far."""

    spec: Spec
    dataset: Dataset
    device: torch.device
    trainer: Trainer
    trials: list[Trial] = field(default_factory=list)
    last_teacher: Teacher | None = None  # made by the first `train` that needs one, and used by the later ones

    @cached_property
    def examples(self) -> Examples:
        return Examples.of(self.spec, self.dataset)

    def encode(self, model: str, features: Sequence[str] | None = None, spec: Spec | None = None) -> EncodedDataset:
        spec = spec or self.spec
        return EncodedDataset.of(spec, self.examples, features_for(model, spec, features), self.device)

    def job(self, data: EncodedDataset, model: str, setting: Setting, seed: int = 0) -> Job:
        name = f"{model}, l2 {setting.l2:.3g}{', slow' if setting.lr_factor < 1 else ''}"
        if setting.ranker_share:
            name += f", {setting.ranker_share:.0%} your ranker"
        build, objective = partial(MODELS[model], data.encoder), LabelLoss(data, setting.ranker_share)
        seed += self.spec.train.seed * 1000
        return Job(name, data, build, setting.l2, seed, objective, lr_factor=setting.lr_factor)

    def run(self, jobs: Sequence[Job]) -> list[Fit]:
        fits = self.trainer.run(jobs)
        for job, fit in zip(jobs, fits, strict=True):
            self.trials.append(Trial(name=job.name, l2=job.l2, valid=fit.valid, curve=fit.curve))
        return fits

    def search(self, data: EncodedDataset, model: str, *, quick: bool = False) -> dict[Setting, Fit]:
        """Try two learning rates, then walk the L2 strength outwards while the best lies at an end. Best first."""
        fits: dict[Setting, Fit] = {}

        def attempt(settings: list[Setting]) -> Setting:
            jobs = [self.job(data, model, setting, len(fits) + at) for at, setting in enumerate(settings)]
            fits.update(zip(settings, self.run(jobs), strict=True))
            return max(fits, key=lambda setting: validation_score(fits[setting].valid))

        given, ranker = self.spec.train.l2, self.spec.train.teacher_column is not None
        if quick:
            attempt([Setting(DEFAULT_L2 if given is None else given, 0.5 * ranker)])
            return fits
        if given is not None:
            best = attempt([Setting(given)])
        else:
            best = attempt([Setting(DEFAULT_L2), Setting(DEFAULT_L2, lr_factor=SLOW)])
            best = attempt([replace(best, l2=best.l2 * step) for step in (_L2_STEP, 1 / _L2_STEP)])
            step = best.l2 / DEFAULT_L2
            for _ in range(_L2_ROUNDS if step != 1 else 0):
                further = replace(best, l2=best.l2 * step)
                best = attempt([further])
                if best != further:
                    break
        if ranker:  # its scores are less noisy than clicks, and so need less regularisation
            attempt([Setting(best.l2 / 2, 0.5, best.lr_factor), Setting(best.l2 / 10, 1.0, best.lr_factor)])
        return dict(sorted(fits.items(), key=lambda entry: -validation_score(entry[1].valid)))

    def teacher(self, data: EncodedDataset, setting: Setting, ready: Sequence[Fit] = ()) -> Teacher:
        """`data` has every feature of the spec, and `ready` are fits that were made on it."""
        has_history = bool(behaviours(data.encoder))
        if self.spec.train.teacher == "din":
            return Teacher.of("din", data, self.run([self.job(data, "din", setting, 100)]))
        kinds = ["two-tower", "din" if has_history else "cold", "deepfm", "two-tower"]
        fits = [*ready, *self.run([self.job(data, kind, setting, 100 + at) for at, kind in enumerate(kinds)])]
        fits.sort(key=lambda fit: -validation_score(fit.valid))
        sizes = range(_LEAST_MEMBERS, len(fits) + 1)
        ensembles = [Teacher.of(f"ensemble of {size}", data, fits[:size]) for size in sizes]
        bar = max(validation_score(ensemble.valid) for ensemble in ensembles) - _TIE
        return next(ensemble for ensemble in reversed(ensembles) if validation_score(ensemble.valid) >= bar)

    def distillation_job(self, data: EncodedDataset, start: Network, teacher: Teacher, l2: float, name: str) -> Job:
        """A teacher's logits carry no noise, so its student needs little of the penalty and keeps its last weights."""
        seed = self.spec.train.seed
        build = partial(_trainable_copy, start)
        least = _DISTIL_STEPS / data.steps_per_epoch
        epochs = max(min(_DISTIL_EPOCHS, self.spec.train.epochs), least)
        return Job(name, data, build, l2 / 100, seed, DistillationLoss(data, teacher, seed), epochs, keep_last=True)

    def train(
        self, model: str, data: EncodedDataset | None = None, teacher: Teacher | None = None, *, quick: bool = False
    ) -> Run:
        started, earlier = time.monotonic(), len(self.trials)
        data = data or self.encode(model)
        is_full = list(data.encoder.features) == list(self.spec.all_features())
        teach = not quick and self.spec.train.teacher != "none"
        if teach and self.spec.train.teacher == "din" and not self.spec.histories():
            raise SpecError("train.teacher: din needs a `history` under features.user, such as {history: item_id}")
        fits = self.search(data, model, quick=quick)
        setting, single = next(iter(fits.items()))
        best = single
        if teach:
            teacher = teacher or self.last_teacher
            if teacher is None:
                full = data if is_full else self.encode("cold")
                teacher = self.last_teacher = self.teacher(full, setting, list(fits.values()) if is_full else [])
            job = self.distillation_job(data, single.model, teacher, setting.l2, f"{model}, distilled")
            [student] = self.run([job])
            # The single fit is the luckiest of many on these rows, so it has to win on logloss as well.
            beaten = (
                validation_score(single.valid) > validation_score(student.valid)
                and single.valid.logloss < student.valid.logloss
            )
            best = single if beaten else student
        held = self.examples.held
        summary = Summary(
            model=model,
            train_rows=len(self.dataset.train),
            l2=setting.l2,
            chosen=best.name,
            trials=self.trials[earlier:],
            quality=self.quality(data, [best.model]),
            popularity={split: popularity(self.spec, self.examples.activity, log) for split, log in held.items()},
            teacher=teacher and teacher.name,
            teacher_quality=self.quality(teacher.data, teacher.members) if teacher else {},
            undistilled=self.quality(data, [single.model]) if teacher else {},
            recall=teacher and recall(data, best.model, teacher),
            undistilled_recall=teacher and recall(data, single.model, teacher),
            seconds=time.monotonic() - started,
        )
        kept = copy.deepcopy(best.model).cpu()  # the original may be in the teacher, which stays on the device
        return Run(summary, kept, data.snapshot, self.dataset.sample, held, single.optimizer)

    def quality(self, data: EncodedDataset, models: Sequence[Network]) -> dict[str, Quality]:
        """Of the mean of the models' calibrated logits, by split. Test labels are read only to report."""
        figures = {}
        for split, log in self.examples.held.items():
            x = data.encode(log)
            logits = [logits_of(each, x) * float(each.calibration[0]) + float(each.calibration[1]) for each in models]
            figures[split] = Evaluator.of(log, self.spec)(expit(np.mean(logits, axis=0, dtype=np.float64)))
        return figures


def _trainable_copy(model: Network) -> Network:
    return copy.deepcopy(model).requires_grad_(True)
