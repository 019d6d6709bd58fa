"""Whether a candidate may replace the current version."""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, logit

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.features.hashing import tuples
from coldrank.features.values import MISSING, Array, Columns
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Store
from coldrank.spec import Spec, Strict
from coldrank_export.offline import score_rows
from coldrank_export.staged import to_torch
from coldrank_training.metrics import Evaluator
from coldrank_training.run import Run

# In standard errors. A gain needs more than a loss, since every round is another try at passing by luck.
_SURE_GAIN, _SURE_LOSS = 3, 2
_OF_THE_CATALOG = {"ndcg_at_10": "NDCG at 10", "recall_at_100": "recall at 100"}


class Gain(Strict):
    """How much better the candidate did on the same events: a sum over them, and the variance of that sum."""

    total: float = 0
    variance: float = 0

    @classmethod
    def of(cls, gains: Array, weights: Array) -> Self:
        """Of independent groups, each with its mean gain. One group alone shows nothing."""
        if len(gains) < 2:
            return cls()
        mean = np.average(gains, weights=weights)
        return cls(total=mean * weights.sum(), variance=(((gains - mean) * weights) ** 2).sum())

    def __add__(self, other: Self) -> Self:
        return type(self)(total=self.total + other.total, variance=self.variance + other.variance)

    @property
    def error(self) -> float:
        return math.sqrt(self.variance)


class Evidence(Strict):
    """The gains of successive candidates over one version. A gain too small for one round to show adds up."""

    against: str = ""  # that version's id
    gains: dict[str, Gain] = {}  # noqa: RUF012  # by metric

    def after(self, against: str, gains: dict[str, Gain]) -> Self:
        """A sum that is no gain starts again, so a quiet spell does not delay the answer to a shift."""
        earlier = self.gains if against == self.against else {}
        sums = {metric: earlier.get(metric, Gain()) + gain for metric, gain in gains.items()}
        return type(self)(against=against, gains={metric: gain for metric, gain in sums.items() if gain.total > 0})


class Verdict(NamedTuple):
    objection: str | None
    evidence: Evidence
    candidate: Quality | None = None
    current: Quality | None = None
    lift: float = 0  # that the candidate's logit gets when it is published


def evaluator_of(spec: Spec, events: Events) -> Evaluator:
    """Feedback keeps every negative, whatever the training log did."""
    evaluator = Evaluator.of(events, spec)
    return evaluator if evaluator.is_drawn else replace(evaluator, negative_rate=1.0)


@torch.no_grad()
def frozen_level(run: Run, held: Events) -> float:
    """The mean score that the run gives these events with its own counters, which no feedback has moved."""
    raw = {name: held.columns[name] for name in run.snapshot.spec.inputs()}
    columns = run.snapshot.completed(raw, times=held["time"])
    return float(run.model.probabilities(to_torch(run.snapshot.encoder.encode(columns, len(held)))).mean())


def compare(
    spec: Spec,
    held: Events,
    scores: Array,
    current: Bundle,
    store: Store,
    evidence: Evidence,
    level: float = 0,
) -> Verdict:
    """`held` are impressions that the candidate has not learned, with their counters, and `scores` its own for them.

    The current version is given the same counters and histories, as the server would give it.

    While a feed may owe clicks, its labels tell the order of items but not how likely a click is. The candidate is
    then lifted until its mean score is at least `level`.
    """
    theirs = LiveFeatures.of(current.snapshot, current.card.digits, store)
    learned = held["position"] <= theirs.position
    fair = ~learned & ~theirs.snapshot.origin.covers(held["time"], held["arrived"])
    held, scores = held.take(fair), scores[fair]
    if held["label"].all() or not held["label"].any():
        return Verdict("the events that neither model has learned lack clicks, or lack views without one", evidence)
    if not np.isfinite(scores).all():
        return Verdict("its scores are not numbers", evidence)
    rival, evaluator = _scores_of(current, theirs, spec, held), evaluator_of(spec, held)
    if evaluator.is_drawn:  # learning within requests leaves the level free, so the current version's is kept
        lift = _lift_to(np.average(rival, weights=evaluator.weights), scores, evaluator.weights)
        scores = expit(_logits(scores) + lift)
        mine, other = evaluator.per_request(scores), evaluator.per_request(rival)
        gains = {
            name: Gain.of(mine[key] - other[key], np.ones(len(mine[key]))) for key, name in _OF_THE_CATALOG.items()
        }
        deciding = list(gains)
    else:
        lift = max(_lift_to(level, scores), 0) if level else 0
        if level:  # the two are compared at one level, so that the lower scores win the candidate nothing
            rival = expit(_logits(rival) + max(_lift_to(level, rival), 0) - lift)
        by_request = Evaluator(evaluator.labels, _requests(held, evaluator.users))
        gains = {"logloss": _logloss_gain(evaluator, scores, rival), "GAUC": _auc_gain(evaluator, scores, rival)}
        gains["AUC within a request"] = _auc_gain(by_request, scores, rival)
        deciding = ["logloss", "AUC within a request"] if spec.data.request_id else ["logloss"]
    evidence = evidence.after(current.version, {metric: gains[metric] for metric in deciding})
    return Verdict(_objection(gains, evidence), evidence, evaluator(scores), evaluator(rival), lift)


def _objection(gains: dict[str, Gain], evidence: Evidence) -> str | None:
    """The first metric may not be worse at all, and the others not beyond chance."""
    for at, (metric, gain) in enumerate(gains.items()):
        if gain.total < (-_SURE_LOSS * gain.error if at else 0):
            return f"its {metric} is worse"
    if not any(gain.total > _SURE_GAIN * gain.error for gain in evidence.gains.values()):
        return "its gain could be chance"
    return None


def _scores_of(current: Bundle, theirs: LiveFeatures, spec: Spec, held: Events) -> Array:
    ours, snapshot = spec.all_features(), theirs.snapshot
    alike: Columns = {
        name: held.columns[name]
        for name, feature in current.spec.all_features().items()
        if name in snapshot.counts and name in held.columns and ours.get(name) == feature
    }
    return score_rows(
        current, snapshot.completed(theirs.converter.columns(held) | alike, times=held["time"]), len(held)
    )


def _logits(scores: Array) -> Array:
    return np.asarray(logit(scores.astype(np.float64).clip(1e-12, 1 - 1e-7)))


def _lift_to(mean: float, scores: Array, weights: Array | None = None) -> float:
    """What must be added to the logits for the scores to have this mean."""
    logits, mean = _logits(scores), min(max(mean, 1e-12), 1 - 1e-7)
    return float(brentq(lambda lift: np.average(expit(logits + lift), weights=weights) - mean, -60, 60))


def _requests(held: Events, users: Array | None) -> Array | None:
    """Without request ids, a request is the events of one user at one time."""
    if held.requests is not None or users is None:
        return held.requests
    return tuples([users[:, None], held["time"][:, None]])[:, 0]


def _logloss_gain(evaluator: Evaluator, scores: Array, rival: Array) -> Gain:
    """One user's events are not independent, so the variance is taken over users too, and the larger one counts."""
    gains = evaluator.losses(rival) - evaluator.losses(scores)
    by_event = Gain.of(gains, np.ones(len(gains)))
    if evaluator.users is None:
        return by_event
    users = np.where(evaluator.users == MISSING, MISSING + np.arange(len(gains)), evaluator.users)
    _, owners, sizes = np.unique(users, return_inverse=True, return_counts=True)
    by_user = Gain.of(np.bincount(owners, gains) / sizes, sizes)
    return Gain(total=by_event.total, variance=max(by_event.variance, by_user.variance))


def _auc_gain(groups: Evaluator, scores: Array, rival: Array) -> Gain:
    (new, rows), (old, _) = groups.per_user(scores), groups.per_user(rival)
    return Gain.of(new - old, rows)
