"""Whether a candidate may replace the current version."""

from typing import NamedTuple

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.features.hashing import tuples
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

    The current version is given the same counters and histories, as the server would give it. A request is the
    events of one user at one time.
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
    rival = score_rows(current, theirs.snapshot.joined(theirs.converter.columns(held), len(held)) | alike, len(held))
    evaluator = evaluator_of(spec, held)
    mine, other = evaluator(scores), evaluator(rival)
    if mine.logloss > other.logloss:
        return Verdict("its logloss is worse", mine, other)
    if evaluator.users is not None:
        requests = Evaluator(evaluator.labels, tuples([evaluator.users[:, None], held["time"][:, None]])[:, 0])
        for name, groups in (("its GAUC", evaluator), ("its AUC within a request", requests)):
            if _ranks_worse(groups, scores, rival):
                return Verdict(f"{name} is worse", mine, other)
    return Verdict(None, mine, other)


def _ranks_worse(groups: Evaluator, scores: Array, rival: Array) -> bool:
    """Whether the mean of the groups' AUCs is lower, by more than chance would make it."""
    (new, rows), (old, _) = groups.per_user(scores), groups.per_user(rival)
    if len(rows) < 2:
        return False
    gain = np.average(new - old, weights=rows)
    return bool(gain < -_GAUC_DOUBT * np.sqrt((((new - old - gain) * rows) ** 2).sum()) / rows.sum())
