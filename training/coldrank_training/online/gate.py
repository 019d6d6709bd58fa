"""Whether a candidate may replace the current version."""

import math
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

_DOUBT = 2  # standard errors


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

    def is_beyond_chance(self) -> bool:
        return abs(self.total) > _DOUBT * math.sqrt(self.variance)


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
    return Evaluator(evaluator.labels, evaluator.users)


@torch.no_grad()
def frozen_level(run: Run, held: Events) -> float:
    """The mean score that the run gives these events with its own counters, which no feedback has moved."""
    raw = {name: held.columns[name] for name in run.snapshot.spec.inputs("user", "context", "item")}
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
    rival = _scores_of(current, theirs, spec, held)
    lift = _lift_to(level, scores)
    if level:  # the two are compared at one level, so that the lower scores win the candidate nothing
        rival = expit(logit(rival) + _lift_to(level, rival) - lift)

    by_user = evaluator_of(spec, held)
    gains = {"logloss": _logloss_gain(by_user, scores, rival), "GAUC": _auc_gain(by_user, scores, rival)}
    gains["AUC within a request"] = _auc_gain(Evaluator(by_user.labels, _requests(held, by_user.users)), scores, rival)
    deciding = ["logloss", "AUC within a request"] if spec.data.request_id else ["logloss"]
    evidence = evidence.after(current.version, {metric: gains[metric] for metric in deciding})
    return Verdict(_objection(gains, evidence), evidence, by_user(scores), by_user(rival), lift)


def _objection(gains: dict[str, Gain], evidence: Evidence) -> str | None:
    for metric, gain in gains.items():
        if gain.total < 0 and (metric == "logloss" or gain.is_beyond_chance()):
            return f"its {metric} is worse"
    if not any(gain.is_beyond_chance() for gain in evidence.gains.values()):
        return "its gain could be chance"
    return None


def _scores_of(current: Bundle, theirs: LiveFeatures, spec: Spec, held: Events) -> Array:
    ours = spec.all_features()
    alike: Columns = {
        name: held.columns[name]
        for name, feature in current.spec.all_features().items()
        if name in current.snapshot.counts and name in held.columns and ours.get(name) == feature
    }
    return score_rows(current, theirs.snapshot.joined(theirs.converter.columns(held), len(held)) | alike, len(held))


def _lift_to(rate: float, scores: Array) -> float:
    """What must be added to the logits for the scores to have at least this mean."""
    logits = logit(scores.astype(np.float64).clip(1e-7, 1 - 1e-7))
    return 0.0 if expit(logits).mean() >= rate else brentq(lambda lift: expit(logits + lift).mean() - rate, 0, 60)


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
