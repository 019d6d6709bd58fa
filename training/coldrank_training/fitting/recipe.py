"""The default recipe: find the regularisation, train a teacher, distil it, and keep what wins on validation rows."""

import copy
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from coldrank.bundle.card import Quality
from coldrank.errors import SpecError
from coldrank.spec import Spec
from coldrank_export.staged import Batch
from coldrank_training import stages
from coldrank_training.data.log import Dataset
from coldrank_training.examples.examples import Examples
from coldrank_training.fitting.distill import DistillationLoss, Teacher, recall
from coldrank_training.fitting.encoded import EncodedDataset, features_for
from coldrank_training.fitting.fit import Fit, Job, logits_of, validation_score
from coldrank_training.fitting.l2_search import DEFAULT_L2, DRAWN_L2, SLOW, L2Search, Setting, steadiest
from coldrank_training.fitting.objectives import LabelLoss
from coldrank_training.fitting.popularity import popularity
from coldrank_training.fitting.stopping import CLEAR
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.metrics import Evaluator
from coldrank_training.models import MODELS, Network
from coldrank_training.models.cold import Cold
from coldrank_training.models.din import behaviours
from coldrank_training.models.two_tower import TwoTower
from coldrank_training.run import Run, Summary, Trial

__all__ = ["DEFAULT_L2", "SLOW", "Recipe", "Setting"]

_DISTIL_STEPS = 400  # or one epoch if that is more. A short log does not limit how many pairs there are to learn from
_MEMBERS = 4  # the teacher gets one more fit if fewer than this many are good
_MOST_MEMBERS = 5
_GOOD = 1.5 * CLEAR  # a fit is good if its validation score is this close to the best
_TIE = 0.0005  # of ensembles whose validation scores are this close, the largest is used, since it is the steadiest


@dataclass
class Recipe:
    """One data set, and the fits made on it so far."""

    spec: Spec
    dataset: Dataset
    device: torch.device
    trainer: Trainer
    trials: list[Trial] = field(default_factory=list)
    last_teacher: Teacher | None = None  # made by the first `train` that needs one, and used by the later ones
    last_setting: Setting | None = None  # what the last `train` found, for further fits like it

    @cached_property
    def examples(self) -> Examples:
        return Examples.of(self.spec, self.dataset)

    def encode(self, model: str, features: Sequence[str] | None = None, spec: Spec | None = None) -> EncodedDataset:
        spec = spec or self.spec
        return EncodedDataset.of(spec, self.examples, features_for(model, spec, features), self.device)

    def job(self, data: EncodedDataset, model: str, setting: Setting, seed: int = 0, rival: Fit | None = None) -> Job:
        name = f"{model}, L2 = {round(setting.l2, 2):g}{', slow' if setting.lr_factor < 1 else ''}"
        if setting.ranker_share:
            name += f", {setting.ranker_share:.0%} your ranker"
        build, objective = partial(MODELS[model], data.encoder), LabelLoss(data, setting.ranker_share)
        seed += self.spec.train.seed * 1000
        curve = rival.curve if rival else ()
        return Job(name, data, build, setting.l2, seed, objective, lr_factor=setting.lr_factor, rival=curve)

    def run(self, jobs: Sequence[Job]) -> list[Fit]:
        fits = self.trainer.run(jobs)
        for job, fit in zip(jobs, fits, strict=True):
            self.trials.append(Trial(name=job.name, l2=job.l2, valid=fit.valid, curve=fit.curve))
        return fits

    def search(self, data: EncodedDataset, model: str, *, quick: bool = False) -> dict[Setting, Fit]:
        """The fits of the search for the L2 strength and the learning rate, best first."""

        def fit(settings: Sequence[Setting], earlier: Sequence[Fit]) -> list[Fit]:
            rival = earlier[0] if earlier else None
            return self.run([self.job(data, model, each, at, rival) for at, each in enumerate(settings, len(earlier))])

        search, given, ranker = L2Search(fit), self.spec.train.l2, self.spec.train.teacher_column is not None
        self.trainer.bar.begin(stages.FIRST_FIT)
        usual, go_on = (DEFAULT_L2, search.go_on) if self.spec.data.label else (DRAWN_L2, search.go_on_broadly)
        usual *= len(data.encoder.heads)  # the loss that it weighs against is a sum over the heads
        search.attempt(Setting(usual if given is None else given, 0.5 * (ranker and quick)))
        if given is None and not quick:
            self.trainer.bar.begin(stages.SEARCH)
            go_on()
        if ranker and not quick:  # its scores are less noisy than clicks, and so need less regularisation
            best = search.best
            search.attempt(Setting(best.l2 / 2, 0.5, best.lr_factor), Setting(best.l2 / 10, 1.0, best.lr_factor))
        return search.fits

    def teacher(self, data: EncodedDataset, setting: Setting, ready: Sequence[Fit] = ()) -> Teacher:
        """`data` has every feature of the spec, and `ready` are fits that were made on it."""
        self.trainer.bar.begin(stages.TEACHER)
        if self.spec.train.teacher == "din":
            return Teacher.of("din", data, self.run([self.job(data, "din", setting, 100)]))
        fits = sorted(ready, key=lambda fit: -fit.score)

        def add(kinds: Sequence[str]) -> None:
            """Each gets as many epochs as the good fits so far have needed."""
            rival = fits[0] if fits else None
            epochs = max(fit.curve[-1].epoch for fit in _good(fits)) if fits else None
            jobs = [self.job(data, kind, setting, 100 + len(fits) + at, rival) for at, kind in enumerate(kinds)]
            jobs = [replace(job, epochs=epochs) for job in jobs]
            fits[:] = sorted([*fits, *self.run(jobs)], key=lambda fit: -fit.score)

        if not any(type(fit.model) is Cold for fit in fits):
            add(["cold"])
        has_history = self.spec.data.item_id in behaviours(data.encoder).values()
        add(["two-tower", "din" if has_history else "deepfm"])
        if len(good := _good(fits)) < _MEMBERS:
            add(["two-tower" if any(isinstance(fit.model, TwoTower) for fit in good) else "cold"])
        sizes = range(min(max(len(_good(fits)), 2), _MEMBERS), min(len(fits), _MOST_MEMBERS) + 1)
        ensembles = [Teacher.of(f"ensemble of {size}", data, fits[:size]) for size in sizes]
        bar = max(validation_score(ensemble.valid) for ensemble in ensembles) - _TIE
        return next(ensemble for ensemble in reversed(ensembles) if validation_score(ensemble.valid) >= bar)

    def distillation_job(self, data: EncodedDataset, start: Network, teacher: Teacher, l2: float, name: str) -> Job:
        """A teacher's logits carry no noise, so its student needs little of the penalty and keeps its last weights."""
        seed, epochs = self.spec.train.seed, max(1, _DISTIL_STEPS / data.steps_per_epoch)
        epochs *= min(len(start.heads), 2)  # several heads leave more to match
        build, objective = partial(_trainable_copy, start), DistillationLoss(data, teacher, seed)
        return Job(name, data, build, l2 / 100, seed, objective, epochs, lr_factor=SLOW, keep_last=True)

    def train(
        self,
        model: str,
        data: EncodedDataset | None = None,
        teacher: Teacher | None = None,
        *,
        quick: bool = False,
        setting: Setting | None = None,
    ) -> Run:
        """With a `setting`, one fit takes the place of the search."""
        started, earlier = time.monotonic(), len(self.trials)
        data = data or self.encode(model)
        is_full = list(data.encoder.features) == list(self.spec.all_features())
        teach = not quick and self.spec.is_taught and (self.spec.train.teacher == "din" or not _has_new_items(data))
        if teach and self.spec.train.teacher == "din" and not self.spec.histories():
            raise SpecError("train.teacher: din needs a `history` under features.user, such as {history: item_id}")
        if setting:
            fits = {setting: self.run([self.job(data, model, setting)])[0]}
        else:
            fits = self.search(data, model, quick=quick)
        self.last_setting = steadiest(fits)
        setting, single = next(iter(fits.items()))
        best = single
        if teach:
            teacher = teacher or self.last_teacher
            if teacher is None:
                full = data if is_full else self.encode("cold")
                ready = list(fits.values()) if is_full else []
                teacher = self.last_teacher = self.teacher(full, self.last_setting, ready)
            self.trainer.bar.begin(stages.DISTILLING)
            job = self.distillation_job(data, single.model, teacher, setting.l2, f"{model}, distilled")
            [student] = self.run([job])
            # The single fit is the luckiest of many on these rows, so it has to win on logloss as well.
            beaten = (
                validation_score(single.valid) > validation_score(student.valid)
                and single.valid.logloss < student.valid.logloss
            )
            best = single if beaten else student
        self.trainer.bar.begin(stages.MEASURING)
        held = self.examples.held
        summary = Summary(
            model=model,
            train_rows=len(self.dataset.train),
            l2=setting.l2,
            ranker_share=setting.ranker_share,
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
        # A ranker's scores give small gradients. With Adam's estimate of those, a click would cause a leap.
        optimizer = fits[min(fits, key=lambda each: each.ranker_share)].optimizer
        return Run(summary, kept, data.snapshot, self.dataset.sample, held, optimizer)

    def quality(self, data: EncodedDataset, models: Sequence[Network]) -> dict[str, Quality]:
        """Of the mean of the models' calibrated logits, by split. Test labels are read only to report."""

        def predict(x: Batch) -> torch.Tensor:
            return models[0].predictions(torch.stack([each.calibrated(each(x)) for each in models]).mean(dim=0))

        held = self.examples.held.items()
        return {split: Evaluator.of(log, self.spec)(logits_of(predict, data.encode(log))) for split, log in held}


def _has_new_items(data: EncodedDataset) -> bool:
    """Whether most validation rows have an item that is ranked by its counters, for want of an embedding.

    An ensemble gains by averaging the noise out of embeddings, so it then gains nothing.
    """
    bag, item_id = data.encoder.bags["item"], data.spec.data.item_id
    if data.new_item_shares is None or item_id not in bag.names:
        return False
    return float(data.new_item_shares[bag.owners.tolist().index(bag.names.index(item_id))]) > 0.5


def _good(fits: Collection[Fit]) -> list[Fit]:
    best = max(fit.score for fit in fits)
    return [fit for fit in fits if fit.score >= best - _GOOD]


def _trainable_copy(model: Network) -> Network:
    return copy.deepcopy(model).requires_grad_(True)
