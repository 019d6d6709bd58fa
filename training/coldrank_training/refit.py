"""The last step of training: the measured model learns the rows that were held out from it, which are the newest."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.values import Columns
from coldrank_export.staged import Batch
from coldrank_training.data.dataset import HELD_ROWS
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.timeline import Timeline, replayed
from coldrank_training.fitting.calibrate import matching_shift
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.encoded import EncodedDataset, encode_log, last_time
from coldrank_training.fitting.fit import Job, logits_of
from coldrank_training.fitting.optimizer import without_momentum
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.stream import Step, Stream
from coldrank_training.metrics import Evaluator
from coldrank_training.models import MODELS, Network
from coldrank_training.online.admission import admit, grown, source_rows, table_sides
from coldrank_training.run import Refit, Run

_LR_FACTOR = 0.3
_STALE_SHARE = 0.25  # of a batch, added to it
_STALE_ROWS = 200_000  # that those are drawn from


def refit(recipe: Recipe, measured: Run) -> Run:
    """`measured` after one pass over the validation and test rows, but for a file that was given as `test`.

    There is no weight decay: in one pass, it would wear away every id that is not in these rows.
    """
    started, dataset, device, spec = time.monotonic(), recipe.dataset, recipe.device, measured.snapshot.spec
    rows, snapshot = _replayed(measured.snapshot, dataset)
    encoder, model, optimizer = _with_new_values(measured, rows)
    snapshot = replace(snapshot, encoder=encoder)
    sample = rows.draw(HELD_ROWS, np.random.default_rng(0))
    stream, x = Stream(encoder, rows, device), encode_log(snapshot, sample, device)
    data = EncodedDataset(dataset, snapshot, stream, x, Evaluator.of(sample, spec), device)
    scale, shift = measured.model.calibration.tolist()
    sampling = math.log(spec.data.negative_rate)
    job = Job(
        f"{measured.summary.chosen}, refitted",
        data,
        lambda: model,
        l2=0,
        seed=spec.train.seed,
        objective=_RefitLoss(data, _stale(measured.snapshot, dataset.held_out, device), scale, shift - sampling),
        epochs=1,
        lr_factor=_LR_FACTOR,
        keep_last=True,
        optimizer=optimizer,
        validated=False,
    )
    recipe.trainer.console.print(f"Refitting on the {len(rows):,} rows that were held out")
    [fit] = recipe.trainer.run([job])
    # A scale that was fitted on rows which the model has learned would be too large, so the measured one stays.
    shift = matching_shift(fit.logits * scale, sample.labels) + sampling
    fit.model.calibration.copy_(torch.tensor([scale, shift]))

    quality = {}
    if spec.data.test and dataset.test:
        logits = logits_of(fit.model, data.encode(dataset.test)).astype(np.float64)
        quality["test"] = Evaluator.of(dataset.test, spec)(expit(logits * scale + shift))
    seconds = measured.summary.seconds + time.monotonic() - started
    record = Refit(rows=len(rows), quality=quality)
    summary = measured.summary.model_copy(update={"refit": record, "seconds": seconds})
    return replace(measured, summary=summary, model=fit.model.cpu(), snapshot=snapshot, optimizer=fit.optimizer)


def _replayed(snapshot: FeatureSnapshot, dataset: Dataset) -> tuple[StoredLog, FeatureSnapshot]:
    """The held-out rows, each with the counters and histories of its own moment, and the snapshot after them all."""
    spec, rows, trained_until = snapshot.spec, dataset.held_out, snapshot.origin.last_time
    if trained_until is None:  # a log without times has neither counters nor histories
        return rows, snapshot
    rows, snapshot = replayed(rows, snapshot)
    origin = snapshot.origin.model_copy(update={"last_time": last_time(dataset.every_row)})
    snapshot = replace(snapshot.merged(), origin=origin)
    if spec.histories() and rows.read(0, 1)["time"][0] < trained_until:
        # The file that was given as `valid` overlaps the training rows in time, so its clicks are not all the newest.
        snapshot = replace(snapshot, users=Timeline.of(spec, dataset.every_row, dataset.users).users)
    return rows, snapshot


def _with_new_values(run: Run, rows: StoredLog) -> tuple[Encoder, Network, Columns]:
    """The run's encoder, model and optimizer state, with an embedding for each value that is frequent in `rows`."""
    first = encoder = run.snapshot.encoder
    weights, optimizer, waiting = run.model.arrays(), without_momentum(run.optimizer), Columns()
    for part in rows:
        larger, waiting = admit(encoder, waiting, part.columns)
        sources, encoder = source_rows(encoder, larger, part.columns, len(part)), larger
        weights, optimizer = (grown(arrays, run.model, sources) for arrays in (weights, optimizer))
    # A new value starts as the unknown value, whose gradients are large. With those it would take too small steps.
    for name, side in table_sides(run.model).items():
        if side in ENTITIES and (squares := optimizer.get(f"{name}:exp_avg_sq")) is not None:
            squares[first.bags[side].rows :] = 0
    return encoder, MODELS[run.summary.model](encoder).restored(weights), optimizer


def _stale(snapshot: FeatureSnapshot, rows: StoredLog, device: torch.device) -> Batch:
    """Vocabularies only grow at their ends, so the grown model can read what the earlier encoder gives."""
    some = rows.draw(_STALE_ROWS, np.random.default_rng(0))
    return encode_log(snapshot, some, device) | {"label": torch.tensor(some.labels[:, None], device=device)}


class _RefitLoss:
    """Logloss on the calibrated logit, so that the calibration still fits the model after the pass.

    A served model meets ids that it has never seen, and counters that are out of date. So each batch also has some
    `stale` rows, encoded as the measured model saw them. Without those, scores drift where items are replaced quickly.
    """

    def __init__(self, data: EncodedDataset, stale: Batch, scale: float, shift: float) -> None:
        self._dropout, self._stale = FeatureDropout(data.encoder, data.device), stale
        self._scale, self._shift = scale, shift

    def __call__(self, model: Network, step: Step) -> Tensor:
        x, count = step.window.take(step.rows), int(len(step.rows) * _STALE_SHARE)
        self._dropout(x, step.generator)
        drawn = torch.randint(len(self._stale["label"]), (count,), generator=step.generator)
        x = {name: torch.cat([x[name], tensor[drawn]]) for name, tensor in self._stale.items()}
        logits = model(x).float() * self._scale + self._shift
        return functional.binary_cross_entropy_with_logits(logits, x["label"][:, 0])
