"""`train --from RUN`: an earlier run goes on with the rows that it has not seen."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from coldrank.bundle.card import Quality
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import SpecError
from coldrank.features.encoder import Encoder
from coldrank.features.stamps import SECOND
from coldrank.features.values import Array
from coldrank.spec import Spec
from coldrank_training import stages
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.timeline import replayed, time_span
from coldrank_training.evaluation.popularity import activity_of
from coldrank_training.examples.examples import Examples, is_replayed
from coldrank_training.fitting.fit import validation_score
from coldrank_training.fitting.popularity import popularity
from coldrank_training.fitting.stopping import CLEAR
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.models import MODELS
from coldrank_training.online.forgetting import without_counts, without_embeddings
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.ranking_metrics import described
from coldrank_training.refit import Pace, fitted_further, quality_of, with_refit
from coldrank_training.run import Run, Summary

# The settings of `data` that a run's counters and weights depend on.
_ROLES = ("labels", "objectives", "position", "user_id", "item_id", "request_id", "time", "negative_rate")
_LEAST_STEPS, _SMALLEST_BATCH, _LARGEST_BATCH = 20, 64, 4096
_BOLD_EPOCHS, _BOLD_LR_FACTOR = (2, 6, 18), 3.0
_CLEAR_LOGLOSS = 0.005  # as a share


class _Attempt(NamedTuple):
    pace: Pace
    run: Run
    valid: Quality


def continued_spec(spec: Spec, run: Run, model: str | None = None) -> Spec:
    """The files and the `train` settings of `spec`, with the run's features and widths."""
    if model not in (None, run.summary.model):
        raise SpecError(f"--from: the earlier run is a {run.summary.model} model, so leave out --model {model}")
    widths = dict.fromkeys(spec.vectors(), 1) | run.snapshot.encoder.statistics.widths
    earlier, spec = run.snapshot.spec, spec.with_lengths(widths)
    old, new = (
        {f"data.{name}": value for name, value in each.data.model_dump(include=set(_ROLES)).items()}
        | {f"features.{section}.{name}": feature.model_dump() for section, name, feature in each.features.placed()}
        for each in (earlier, spec)
    )
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        raise SpecError(
            f"--from: the spec differs from the earlier run's in {', '.join(changed)}. "
            "A warm start keeps the features and the roles of the columns, so undo that, or train without --from"
        )
    data = spec.data.model_copy(update={"exact_accents": earlier.data.exact_accents})
    return earlier.model_copy(update={"data": data, "train": spec.train})


def warm_start(spec: Spec, earlier: Run, dataset: Dataset, device: torch.device, trainer: Trainer) -> tuple[Run, Run]:
    """The run that was measured, and the final one. `dataset` has only what the earlier run lacks.

    Both start from the earlier weights, and the final one learns the held-out rows among the others. Ending on those
    few alone, as a refit does, would leave the model and its calibration leaning towards them.
    """
    started, start = time.monotonic(), _caught_up(spec, earlier, dataset)
    trainer.bar.begin(stages.WARM_START)
    rows, snapshot = _replayed(start.snapshot, dataset, dataset.train)
    held = _examples(snapshot, dataset, dataset.held_out).with_held_out().held

    def attempt(pace: Pace) -> _Attempt:
        examples = _examples(snapshot, dataset, dataset.train)
        run = fitted_further(start, rows, snapshot, examples, pace, device, trainer)
        quality = quality_of(run, held["valid"], device)
        trainer.console.print(f"{pace.name}: validation {described(quality)}, logloss {quality.logloss:.4f}")
        return _Attempt(pace, run, quality)

    attempts = map(attempt, _paces(earlier.summary.model, len(rows), spec.train.epochs))
    best = next(attempts)
    while (bolder := next(attempts, None)) and _is_clearly_better(bolder.valid, best.valid):
        best = bolder
    trainer.bar.begin(stages.MEASURING)
    # The earlier model is compared on the same counters and histories, which a server that takes feedback gives it.
    rival = replace(start, snapshot=snapshot)
    assert snapshot.activity is not None
    summary = Summary(
        model=earlier.summary.model,
        train_rows=len(dataset.train),
        l2=earlier.summary.l2,
        ranker_share=earlier.summary.ranker_share,
        chosen=best.pace.name,
        trials=[],
        quality={split: quality_of(best.run, log, device) for split, log in held.items()},
        popularity={split: popularity(spec, snapshot.activity, log) for split, log in held.items()},
        earlier={split: quality_of(rival, log, device) for split, log in held.items()},
    )
    measured = replace(best.run, summary=summary, holdouts=held)
    trainer.bar.begin(stages.REFITTING)
    # From the start again, since a replay that began with the held-out rows could give them no stale features.
    rows, snapshot = _replayed(start.snapshot, dataset, dataset.every_row)
    examples, pace = _examples(snapshot, dataset, dataset.every_row), best.pace._replace(name=f"{best.pace.name}, all")
    owed = _owed(snapshot.encoder, dataset)
    final = fitted_further(start, rows, snapshot, examples, pace, device, trainer, owed=owed)
    return measured, with_refit(measured, final, dataset, device, time.monotonic() - started)


def _owed(encoder: Encoder, dataset: Dataset) -> Array:
    """Per head: the share that the new rows still lack of a label that comes late, such as a purchase.

    That is taken to be as much as has come for the earlier run's impressions while these rows were being logged.
    """
    rows = dataset.every_row
    impressions = rows.clicks + (rows.views - rows.clicks) / encoder.spec.data.negative_rate
    spans = np.array([head.scale.span for head in encoder.heads[1:]])
    return np.asarray(np.r_[0, dataset.late_labels / spans / impressions])


def _paces(model: str, rows: int, most_epochs: int) -> Iterator[Pace]:
    """Gentlest first. Where little has changed, anything bolder only fits the noise of the new rows."""
    batch_size = min(max(rows // _LEAST_STEPS, _SMALLEST_BATCH), _LARGEST_BATCH)
    yield Pace(f"{model}, warm start", batch_size=batch_size)
    for epochs in (each for each in _BOLD_EPOCHS if each <= most_epochs):
        yield Pace(f"{model}, warm start of {epochs} epochs", epochs, _BOLD_LR_FACTOR, batch_size)


def _is_clearly_better(bolder: Quality, gentler: Quality) -> bool:
    """A day's held-out rows are few, so a gain has to show in both figures."""
    gain = validation_score(bolder) - validation_score(gentler)
    return gain > CLEAR and bolder.logloss < (1 - _CLEAR_LOGLOSS) * gentler.logloss


def _caught_up(spec: Spec, earlier: Run, dataset: Dataset) -> Run:
    """With the new tables and the clicks that have come for its impressions, and without the users deleted since."""
    if len(dataset.deleted_users):
        earlier = _without_users(earlier, dataset.deleted_users)
    encoder = Encoder(spec, earlier.snapshot.encoder.statistics, earlier.snapshot.encoder.vocabularies)
    snapshot = replace(
        earlier.snapshot, encoder=encoder, users=dataset.users, items=dataset.items, attributes=dataset.attributes
    )
    if dataset.late_clicks and spec.data.time:
        snapshot = replace(replayed(dataset.late_clicks, snapshot)[1].merged(), ties={})
    return replace(earlier, snapshot=snapshot, sample=dataset.sample)


def _examples(snapshot: FeatureSnapshot, dataset: Dataset, log: StoredLog) -> Examples:
    """Whose held-out rows are `log`."""
    horizon = snapshot.encoder.statistics.horizon
    held, microseconds = {"valid": dataset.valid}, None if horizon is None else int(horizon * SECOND)
    return Examples(replace(dataset, held_out=log), dataset.train, held, snapshot, microseconds)


def _replayed(before: FeatureSnapshot, dataset: Dataset, log: StoredLog) -> tuple[StoredLog, FeatureSnapshot]:
    """The rows to learn, each with the features of its own moment, and the snapshot after them all."""
    rows, after = log, before
    if is_replayed(before.spec):
        rows, store = _examples(before, dataset, log).after_held_out()
        after = replace(
            before, users=store.users, counts=store.counts, neighbours=store.neighbours, newest=store.newest
        )
    elif before.spec.data.time:
        rows, after = replayed(log, before)
    times = [each for each in (before.origin.last_time, time_span(log)[1]) if each is not None]
    origin = dataset.origin.model_copy(update={"last_time": max(times, default=None), "gaps": before.origin.gaps})
    return rows, replace(after.merged(), origin=origin, activity=activity_of(before.spec, log, before.activity))


def _without_users(run: Run, users: Array) -> Run:
    """Without their counters and embeddings, as the learner forgets them."""
    encoder, state = without_embeddings(OnlineModel.of(run, run.snapshot.spec.train.learning_rate), users, run)
    snapshot = replace(without_counts(run.snapshot, users, {}, run), encoder=encoder)
    model = MODELS[run.summary.model](encoder).eval().restored(state["weights"])
    return replace(run, snapshot=snapshot, model=model, optimizer=state["optimizer"])
