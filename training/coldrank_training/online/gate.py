"""Whether a candidate may replace the current version."""

from typing import NamedTuple

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.features.values import Array, Columns
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Store
from coldrank.spec import Spec
from coldrank_export.offline import score_rows
from coldrank_training.metrics import Evaluator

_GAUC_DOUBT = 2  # standard errors


class Verdict(NamedTuple):
    objection: str | None
    candidate: Quality | None = None
    current: Quality | None = None


def evaluator_of(spec: Spec, events: Events) -> Evaluator:
    """Feedback keeps every negative, whatever the training log did."""
    evaluator = Evaluator.of(events, spec)
    return Evaluator(evaluator.labels, evaluator.users)


def compare(spec: Spec, held: Events, scores: Array, current: Bundle, store: Store) -> Verdict:
    """`held` are impressions that the candidate has not learned, with their counters, and `scores` its own for them.

    The current version is given the same counters and histories, as the server would give it.
    """
    theirs = LiveFeatures.of(current.snapshot, current.card.digits, store)
    learned = held["position"] <= theirs.position
    fair = ~learned & ~theirs.snapshot.origin.covers(held["time"], held["arrived"])
    held, scores = held.take(fair), scores[fair]
    if held["label"].all() or not held["label"].any():
        return Verdict("the events that neither model has learned lack clicks, or lack views without one")
    if not np.isfinite(scores).all():
        return Verdict("its scores are not numbers")
    ours = spec.all_features()
    alike: Columns = {
        name: held.columns[name]
        for name, feature in current.spec.all_features().items()
        if name in current.snapshot.counts and name in held.columns and ours.get(name) == feature
    }
    rival = score_rows(current, theirs.read(held).columns | alike, len(held))
    evaluator = evaluator_of(spec, held)
    mine, other = evaluator(scores), evaluator(rival)
    if mine.logloss > other.logloss:
        return Verdict("its logloss is worse", mine, other)
    (new, rows), (old, _) = evaluator.per_user(scores), evaluator.per_user(rival)
    if len(rows) > 1:
        error = np.sqrt((((new - old - mine.gauc + other.gauc) * rows) ** 2).sum()) / rows.sum()
        if mine.gauc < other.gauc - _GAUC_DOUBT * error:
            return Verdict("its GAUC is worse", mine, other)
    return Verdict(None, mine, other)
