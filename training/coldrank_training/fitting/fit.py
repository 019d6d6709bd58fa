"""One fit: Adam, a running average of the weights, and early stopping on validation rows."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coldrank.bundle.card import LabelQuality, Quality
from coldrank.errors import DataError
from coldrank.features.values import Array, Columns
from coldrank.spec import Strict
from coldrank_export.staged import Batch
from coldrank_training.checkpoint import Checkpoint, Parts
from coldrank_training.fitting import distributed, stopping
from coldrank_training.fitting.calibrate import Calibration
from coldrank_training.fitting.encoded import EncodedDataset, rows_of
from coldrank_training.fitting.loop import TrainingLoop, flushing_denormals
from coldrank_training.fitting.objectives import LabelLoss, Objective
from coldrank_training.fitting.optimizer import TableSettings
from coldrank_training.fitting.progress import resume
from coldrank_training.metrics import Point
from coldrank_training.models import Network

CHECKPOINT_SECONDS = 30.0
_AVERAGES = 50  # the most updates of the running average in an epoch, since each one reads all the weights
_PARTS = ("weights", "average", "optimizer", "best", "logits")


@dataclass
class Fit:
    model: Network  # calibrated, and in evaluation mode
    valid: Quality
    logits: Array  # of the validation rows, before calibration
    curve: list[Point]
    optimizer: Columns = field(default_factory=dict)  # Adam's state after the last step
    name: str = ""

    @property
    def score(self) -> float:
        return validation_score(self.valid)


@dataclass(frozen=True)
class Job:
    name: str
    data: EncodedDataset
    build: Callable[[], Network]
    l2: float  # the L2 penalty on the embeddings, against the loss summed over all rows. Larger values regularise more
    seed: int
    objective: Objective | None = None
    epochs: float | None = None
    lr_factor: float = 1.0
    keep_last: bool = False  # keep the last weights, and not those that did best on the validation rows
    resumable: bool = True  # false if the objective has weights of its own, which a checkpoint would miss
    optimizer: Columns = field(default_factory=dict)  # the state that Adam starts from
    validated: bool = True  # false if it also learns the rows that it is checked on, so that its figures mean nothing
    rival: Sequence[Point] = ()  # the curve of the best fit so far. This fit ends once it has no hope of matching that


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """Matrix products in bfloat16 on a CPU that has it in hardware. Weights and every reported figure stay fp32."""
    abilities = torch.cpu.get_capabilities()
    native = device.type == "cpu" and bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=native)


@torch.no_grad()
def logits_of(model: Callable[[Batch], Tensor], x: Batch) -> Array:
    count = len(next(iter(x.values())))
    parts = [model(rows_of(x, slice(start, start + 2048))) for start in range(0, count, 2048)]
    return torch.cat(parts).float().cpu().numpy()


def calibrated_quality(model: Network, logits: Array, data: EncodedDataset) -> tuple[Quality, Calibration]:
    """Validation figures after calibration on those same rows, and that calibration."""
    if not np.isfinite(logits).all():
        raise DataError("training diverged; set a smaller train.learning_rate")
    calibration = Calibration.of(model, logits, data.valid_targets, data.spec.data.negative_rate)
    return data.evaluator(calibration.predictions(model, logits)), calibration


def validation_score(quality: Quality) -> float:
    """The validation score that fits are compared by. It follows the metric that fits the log.

    That is recall and NDCG for a log of positives, and otherwise the AUC within a request or within a user, which the
    overall AUC steadies because it is less noisy. Several labels are averaged, and a rare one counts for less, because
    its figures are mostly noise. Recall against the real ranker counts too, where it is known.
    """
    if quality.recall_at_100 is not None and quality.ndcg_at_10 is not None:
        return (quality.recall_at_100 + quality.ndcg_at_10) / 2
    score = _order_score(quality)
    if quality.objectives and quality.mean is not None:
        further = quality.objectives.values()
        rates = np.array([quality.mean, *(quality.mean if each.logloss is None else each.mean for each in further)])
        score = float(np.average([score, *map(_order_score, further)], weights=rates * (1 - rates)))
    return score if quality.ranker_recall is None else 0.75 * score + 0.25 * quality.ranker_recall


def _order_score(quality: Quality | LabelQuality) -> float:
    """The overall AUC gets little weight, since much of it is about which users click, and that changes no ranking."""
    return 0.8 * (quality.gauc if quality.request_auc is None else quality.request_auc) + 0.2 * quality.auc


class _Record(Strict):
    step: int
    finished: bool
    losses: list[float]
    curve: list[Point]
    best: Quality | None


class Fitting:
    """A fit under way. With a `checkpoint` folder it saves itself there, and goes on exactly as if never stopped."""

    def __init__(self, job: Job, checkpoint: Path | None = None) -> None:
        torch.manual_seed(job.seed)  # initial weights come from torch's one global generator
        data, self.job, self._checkpoint = job.data, job, checkpoint
        tables = TableSettings(weight_decay=job.l2 / data.train.total, sparse=True)
        rate = job.lr_factor * data.spec.train.learning_rate
        self._loop = TrainingLoop(job.build().to(data.device), rate, lambda name: tables)
        self._loop.optimizer.restore(job.optimizer)
        self._step, self.finished = 0, False
        self._interval = stopping.check_interval(data.steps_per_epoch)
        self._losses: list[Tensor] = []
        self._curve: list[Point] = []
        self._best: Fit | None = None
        if checkpoint and (kept := distributed.from_first(partial(resume, checkpoint, _Record, *_PARTS))):
            self._restore(*kept)

    @property
    def epoch(self) -> float:
        return self._step / self.job.data.steps_per_epoch

    @property
    def is_hopeless(self) -> bool:
        return stopping.is_hopeless(self._scores(self._curve), self._scores(self.job.rival), self._interval)

    def _scores(self, curve: Sequence[Point]) -> stopping.Curve:
        return [(round(point.epoch * self.job.data.steps_per_epoch), validation_score(point.valid)) for point in curve]

    @flushing_denormals()
    @torch.enable_grad()
    def run(self, report: Callable[[float], None] = lambda epoch: None) -> Fit:
        """Returns the average of the recent weights at the best check."""
        job, data, per_epoch = self.job, self.job.data, self.job.data.steps_per_epoch
        last = math.ceil(round(per_epoch * (job.epochs or data.spec.train.epochs), 6))
        # On drawn rows, a fit rests on a plateau once it reads the counters, and gains again with its embeddings.
        waiting = self._interval * (2 if data.evaluator.is_drawn else 1)
        average_every = max(per_epoch // _AVERAGES, 4)
        objective, steps = job.objective or LabelLoss(data), data.train.steps(per_epoch, job.seed, self._step)
        shared, due = distributed.averaging(self._loop.optimizer.dense), time.monotonic() + CHECKPOINT_SECONDS
        while not self.finished:
            with fast_products(data.device):
                loss = shared(partial(objective, self._loop.model, next(steps)))
            self._loop.step(loss * data.train.weight)
            self._losses.append(loss.detach())
            self._step += 1
            if self._step % average_every == 0 or self._step == last:
                self._loop.update_average(4 * average_every / self._step)  # over about the last quarter of the steps
                report(self.epoch)
            if job.keep_last:  # no check decides anything, but one halfway gives the report a curve
                if self._step == last or (job.validated and self._step == last // 2):
                    self._check()
            elif self._step == last or stopping.check_is_due(self._step, self._interval):
                self._check()
                self.finished = self.is_hopeless or stopping.has_stalled(self._scores(self._curve), waiting)
            self.finished |= self._step == last
            if (now := time.monotonic()) >= due or self.finished:
                self.save()
                due = time.monotonic() + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - now))
        if self._best is None:
            raise DataError("there are no training rows")
        self._best.optimizer = self._loop.optimizer.state()
        return self._best

    def _check(self) -> None:
        data, rows = self.job.data, len(self.job.data.evaluator.labels)
        own = slice(*(rows * at // distributed.count() for at in (distributed.rank(), distributed.rank() + 1)))
        logits = np.concatenate(distributed.from_all(logits_of(self._loop.average, rows_of(data.valid, own))))
        quality, calibration = calibrated_quality(self._loop.average, logits, data)
        gain = validation_score(quality) - max(
            (validation_score(point.valid) for point in self._curve), default=-math.inf
        )
        self._curve.append(Point(epoch=self.epoch, train_loss=float(torch.stack(self._losses).mean()), valid=quality))
        self._losses.clear()
        if gain > 0 or self.job.keep_last:
            self._best = Fit(copy.deepcopy(self._loop.average), quality, logits, self._curve, name=self.job.name)
            calibration.apply_to(self._best.model)

    def save(self) -> None:
        if self._checkpoint is None or distributed.rank():
            return
        best, losses = self._best, [float(loss) for loss in self._losses]
        parts = {"optimizer": self._loop.optimizer.state()} if self.finished else self._loop.state()
        parts |= {"best": best.model.arrays(), "logits": {"valid": best.logits}} if best else {}
        record = _Record(
            step=self._step,
            finished=self.finished,
            losses=losses,
            curve=self._curve,
            best=best and best.valid,
        )
        Checkpoint.save(self._checkpoint, record, parts)

    def _restore(self, record: _Record, parts: Parts) -> None:
        self._step, self.finished, self._curve = record.step, record.finished, record.curve
        self._losses = [torch.tensor(loss, device=self.job.data.device) for loss in record.losses]
        if record.best:
            model = copy.deepcopy(self._loop.average).restored(parts["best"])
            self._best = Fit(model, record.best, parts["logits"]["valid"], self._curve, name=self.job.name)
        if self.finished:
            self._loop.optimizer.restore(parts["optimizer"])
        else:
            self._loop.restore(parts)
