"""The last step of training: the measured model learns the rows that were held out from it, which are the newest."""

import copy
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldrank.bundle.card import Quality
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array, Columns
from coldrank_export.staged import Batch, to_torch
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.timeline import Timeline, replayed, time_span
from coldrank_training.evaluation.popularity import activity_of
from coldrank_training.examples.examples import Examples, frozen_requests, is_replayed
from coldrank_training.fitting.calibrate import Calibration
from coldrank_training.fitting.dropout import FeatureDropout, new_item_shares
from coldrank_training.fitting.encoded import EncodedDataset, encode_log, rows_of, snapshot_of
from coldrank_training.fitting.fit import Job, logits_of
from coldrank_training.fitting.objectives import Loss, logits_by_request
from coldrank_training.fitting.optimizer import without_momentum
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.stream import Step, Stream
from coldrank_training.fitting.targets import targets_of
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.fitting.vocabulary import logged
from coldrank_training.metrics import Evaluator
from coldrank_training.models import MODELS, Network
from coldrank_training.online.admission import admit, grown, source_rows, table_sides
from coldrank_training.run import Refit, Run

_LR_FACTOR = 0.3
_DRAWN_LR_FACTOR = 0.05  # drawn rows repeat each event of a short period, which larger steps would learn by heart
_SAMPLE_ROWS = 200_000  # that the calibration is matched on
_STALE_SHARE = 0.25  # of a batch, added to it
_STALE_ROWS = 200_000  # that those are drawn from


class Pace(NamedTuple):
    """How hard a trained model learns further rows."""

    name: str
    epochs: int = 1
    lr_factor: float = 1.0  # of the refit's learning rate
    batch_size: int | None = None


def refit(recipe: Recipe, measured: Run) -> Run:
    """`measured` after one pass over the validation and test rows, but for a file that was given as `test`."""
    started, dataset, device = time.monotonic(), recipe.dataset, recipe.device
    rows, snapshot = _replayed(measured.snapshot, recipe.examples)
    snapshot = replace(snapshot, activity=activity_of(snapshot.spec, dataset.every_row))
    recipe.trainer.console.print(f"Refitting on the {len(dataset.held_out):,} rows that were held out")
    pace = Pace(f"{measured.summary.chosen}, refitted")
    final = fitted_further(measured, rows, snapshot, recipe.examples, pace, device, recipe.trainer)
    return with_refit(measured, final, dataset, device, time.monotonic() - started)


def fitted_further(
    run: Run,
    rows: StoredLog,
    snapshot: FeatureSnapshot,
    examples: Examples,
    pace: Pace,
    device: torch.device,
    trainer: Trainer,
    *,
    owed: Array | float = 0.0,
) -> Run:
    """`run` once it has learned `rows`, which the held-out rows of `examples` gave. `snapshot` has counted them.

    `owed` [heads] is how much each label's mean share will yet rise on these rows. The calibration allows for it.
    There is no weight decay: it would wear away every id that is not in these rows.
    """
    encoder, model, optimizer = _with_new_values(run, rows)
    spec, snapshot = snapshot.spec, replace(snapshot, encoder=encoder)
    sample = rows.draw(_SAMPLE_ROWS, np.random.default_rng(0))
    data = EncodedDataset(examples, snapshot, Stream(encoder, rows, device, snapshot), sample, device, pace.batch_size)
    if is_replayed(spec):  # its rows are as stale as serving's already, and lose their items' ids as often
        valid = encode_log(run.snapshot, examples.held["valid"], device)
        dropout, stale = FeatureDropout(encoder, device, new_item_shares(encoder, valid)), {}
    else:
        dropout, stale = FeatureDropout(encoder, device), _stale(run.snapshot, examples.dataset.held_out, device)
    job = Job(
        pace.name,
        data,
        lambda: model,
        l2=0,
        seed=spec.train.seed,
        objective=_RefitLoss(dropout, stale, Loss(spec.data.negative_rate, ranker_share=run.summary.ranker_share)),
        epochs=pace.epochs,
        lr_factor=pace.lr_factor * (_LR_FACTOR if spec.data.label else _DRAWN_LR_FACTOR),
        keep_last=True,
        optimizer=optimizer,
        validated=False,
    )
    [fit] = trainer.run([job])
    # A scale that was fitted on rows which the model has learned would be too large, so the measured one stays.
    scales = run.model.calibration[0].reshape(-1).tolist()
    targets = data.valid_targets | {"label": data.valid_targets["label"] + owed}
    logits = fit.logits
    if is_replayed(spec):  # the items that `run` lacked count as unknown, as a like share of tomorrow's will be
        logits = logits_of(fit.model, data.valid | {"item_ids": encode_log(run.snapshot, sample, device)["item_ids"]})
    Calibration.of(fit.model, logits, targets, spec.data.negative_rate, scales).apply_to(fit.model)
    return replace(run, model=fit.model.cpu(), snapshot=snapshot, optimizer=fit.optimizer)


def quality_of(run: Run, log: Events, device: torch.device) -> Quality:
    scores = logits_of(copy.deepcopy(run.model).to(device).probabilities, encode_log(run.snapshot, log, device))
    return Evaluator.of(log, run.snapshot.spec)(scores)


def with_refit(measured: Run, final: Run, dataset: Dataset, device: torch.device, seconds: float) -> Run:
    """The `final` run with the figures of the `measured` one, and with its own on a file that was given as `test`."""
    quality, holdouts = {}, dict(measured.holdouts)
    if final.snapshot.spec.data.test and dataset.test:
        holdouts["test"] = _as_served(final.snapshot, dataset, dataset.test)
        quality["test"] = quality_of(final, holdouts["test"], device)
    record = Refit(rows=len(dataset.held_out), quality=quality)
    summary = measured.summary.model_copy(update={"refit": record, "seconds": measured.summary.seconds + seconds})
    return replace(final, summary=summary, holdouts=holdouts)


def _as_served(snapshot: FeatureSnapshot, dataset: Dataset, rows: Events) -> Events:
    """By a server that gets no feedback."""
    if not snapshot.spec.data.label:
        return frozen_requests(snapshot, dataset.every_row, rows)
    return rows.with_columns(snapshot.completed(rows.columns, times=rows.times)) if is_replayed(snapshot.spec) else rows


def _replayed(snapshot: FeatureSnapshot, examples: Examples) -> tuple[StoredLog, FeatureSnapshot]:
    """The held-out rows, each with the counters and histories of its own moment, and the snapshot after them all."""
    spec, dataset, trained_until = snapshot.spec, examples.dataset, snapshot.origin.last_time
    rows, last_time = dataset.held_out, time_span(dataset.every_row)[1]
    origin = dataset.origin.model_copy(update={"last_time": last_time, "gaps": snapshot.origin.gaps})
    if is_replayed(spec):
        rows, store = examples.after_held_out()
        return rows, snapshot_of(snapshot.encoder, store, dataset, origin, None)
    if trained_until is None:  # a log without times has neither counters nor histories
        return rows, replace(snapshot, origin=origin)
    rows, snapshot = replayed(rows, snapshot)
    snapshot = replace(snapshot.merged(), origin=origin)
    if spec.histories() and rows.read(0, 1)["time"][0] < trained_until:
        # The file that was given as `valid` overlaps the training rows in time, so its clicks are not all the newest.
        snapshot = replace(snapshot, users=Timeline.of(spec, dataset.every_row, dataset.users).users)
    return rows, snapshot


def _with_new_values(run: Run, rows: StoredLog) -> tuple[Encoder, Network, Columns]:
    """The run's encoder, model and optimizer state, with an embedding for each value that is frequent in `rows`."""
    first = encoder = run.snapshot.encoder
    weights, optimizer, waiting = run.model.arrays(), without_momentum(run.optimizer), Columns()
    for part in logged(first.spec, rows):
        larger, waiting = admit(encoder, waiting, part.columns)
        columns = encoder.vectors.blank(len(part)) | part.columns  # no vector has a part in the vocabulary
        sources, encoder = source_rows(encoder, larger, columns, len(part)), larger
        weights, optimizer = (grown(arrays, run.model, sources) for arrays in (weights, optimizer))
    # A new value starts as the unknown value, whose gradients are large. With those it would take too small steps.
    for name, side in table_sides(run.model).items():
        if side in ENTITIES and (squares := optimizer.get(f"{name}:exp_avg_sq")) is not None:
            squares[first.bags[side].rows :] = 0
    return encoder, MODELS[run.summary.model](encoder).restored(weights), optimizer


def _stale(snapshot: FeatureSnapshot, rows: StoredLog, device: torch.device) -> Batch:
    """Vocabularies only grow at their ends, so the grown model can read what the earlier encoder gives."""
    some = rows.draw(_STALE_ROWS, np.random.default_rng(0))
    return encode_log(snapshot, some, device) | to_torch(targets_of(snapshot.encoder, some), device)


class _RefitLoss:
    """Logloss on the calibrated logit, so that the calibration still fits the model after the pass.

    A served model meets ids that it has never seen, and counters that are out of date. So each batch also has some
    `stale` rows, encoded as the measured model saw them. Without those, scores drift where items are replaced quickly.
    """

    def __init__(self, dropout: FeatureDropout, stale: Batch, loss: Loss) -> None:
        self._dropout, self._stale, self._of_logits = dropout, stale, loss

    def __call__(self, model: Network, step: Step) -> Tensor:
        x, count = step.window.take(step.rows), int(len(step.rows) * _STALE_SHARE)
        self._dropout(x, step.generator)
        loss = self._loss(model, x)
        if not self._stale or not count:
            return loss
        drawn = torch.randint(len(self._stale["label"]), (count,), generator=step.generator)
        return loss.lerp(
            self._loss(model, rows_of(self._stale, drawn.to(loss.device))), count / (len(step.rows) + count)
        )

    def _loss(self, model: Network, x: Batch) -> Tensor:
        return self._of_logits(model, logits_by_request(model, x), x)
