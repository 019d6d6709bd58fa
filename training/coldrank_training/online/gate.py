"""Whether a candidate may replace the current version."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import expit, logit

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Quality
from coldrank.events.batch import Events
from coldrank.features.hashing import tuples
from coldrank.features.values import MISSING, Array, Columns
from coldrank.heads import main_scores
from coldrank.live.features import LiveFeatures
from coldrank.live.outcomes import late_labels
from coldrank.live.store import Store
from coldrank.spec import Spec, Strict
from coldrank_export.offline import score_rows
from coldrank_export.staged import to_torch
from coldrank_training.fitting.calibrate import matching_shift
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
    return Evaluator.of(events, spec, is_sampled=False)


@torch.no_grad()
def frozen_level(run: Run, held: Events) -> float:
    """The mean score that the run gives these events with its own counters, which no feedback has moved."""
    raw = {name: held.columns[name] for name in run.snapshot.spec.inputs()}
    columns = run.snapshot.completed(raw, times=held["time"])
    scores = run.model.probabilities(to_torch(run.snapshot.encoder.encode(columns, len(held))))
    return float(main_scores(scores.numpy()).mean())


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
    if theirs.snapshot.encoder.vectors:  # events do not carry them, so it needs the rows that were written since
        theirs = theirs.with_rows(*store.changed(theirs.position))
    all_own, all_rival, evaluator = scores, _scores_of(current, theirs, spec, held), evaluator_of(spec, held)
    scores, rival = main_scores(all_own), main_scores(all_rival)
    if evaluator.is_drawn:  # learning within requests leaves the level free, so the current version's is kept
        lift = matching_shift(_logits(scores), rival, evaluator.weights)
        scores = expit(_logits(scores) + lift)
        mine, other = evaluator.per_request(scores), evaluator.per_request(rival)
        gains = {
            name: Gain.of(mine[key] - other[key], np.ones(len(mine[key]))) for key, name in _OF_THE_CATALOG.items()
        }
        deciding = list(gains)
    else:
        lift = _lift_to(level, scores) if level else 0
        if level:  # the two are compared at one level, so that the lower scores win the candidate nothing
            rival = expit(_logits(rival) + _lift_to(level, rival) - lift)
        by_request = Evaluator(evaluator.labels, _requests(held, evaluator.users))
        losses = evaluator.losses(rival) - evaluator.losses(scores)
        gains = {"logloss": _loss_gain(evaluator, losses), "GAUC": _auc_gain(evaluator, scores, rival)}
        gains["AUC within a request"] = _auc_gain(by_request, scores, rival)
        deciding = ["logloss", "AUC within a request"] if spec.data.request_id else ["logloss"]
        further = _further(evaluator, all_own, all_rival, current.spec.data.labels, late_labels(store))
        if further:
            gains, deciding = _with_further(evaluator, losses, further, gains, deciding)
    evidence = evidence.after(current.version, {metric: gains[metric] for metric in deciding})
    if all_own.ndim > 1:
        scores = np.c_[scores, all_own[:, 1:]]
        rival = np.c_[rival, all_rival[:, 1:]] if current.spec.data.labels == spec.data.labels else rival
    return Verdict(_objection(gains, evidence), evidence, evaluator(scores), evaluator(rival), lift)


class _Label(NamedTuple):
    """One after the first, with both versions' predictions of it."""

    evaluator: Evaluator
    scores: Array
    rival: Array

    def loss_gains(self) -> Array:
        """Per event, in the unit of logloss. For a number, that is its squared error over twice its variance."""
        evaluator = self.evaluator
        gains = evaluator.losses(self.rival) - evaluator.losses(self.scores)
        return np.asarray(gains / (2 * evaluator.labels.var(dtype=np.float64)) if evaluator.is_number else gains)


def _further(main: Evaluator, scores: Array, rival: Array, theirs: Sequence[str], late: set[str]) -> dict[str, _Label]:
    """The labels that both versions predict, and that differ among these events.

    The newest impressions still lack some of a label that comes `late`, which would favour the version that predicts
    less of it. So there, both are scaled to the mean that the label has so far.
    """
    labels = {}
    for at, (name, evaluator) in enumerate(main.further.items(), 1):
        if name in theirs and evaluator.is_mixed:
            both = scores[:, at], rival[:, theirs.index(name)]
            own, other = (each * (evaluator.mean / each.mean() if name in late and each.mean() else 1) for each in both)
            labels[name] = _Label(evaluator, own, other)
    return labels


def _with_further(
    main: Evaluator, losses: Array, further: dict[str, _Label], gains: dict[str, Gain], deciding: list[str]
) -> tuple[dict[str, Gain], list[str]]:
    """The sum of all labels' losses becomes the first metric. A sure gain on any one label decides."""
    by_label = {f"loss on {name}": label.loss_gains() for name, label in further.items()}
    gains = {"total loss": _loss_gain(main, losses + sum(by_label.values()))} | gains
    gains |= {metric: _loss_gain(main, each) for metric, each in by_label.items()}
    return gains | {f"GAUC on {name}": _auc_gain(*label) for name, label in further.items()}, [*deciding, *by_label]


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


def _lift_to(mean: float, scores: Array) -> float:
    """What must be added to the logits for the scores to have at least this mean."""
    return max(matching_shift(_logits(scores), np.full(len(scores), mean)), 0)


def _requests(held: Events, users: Array | None) -> Array | None:
    """Without request ids, a request is the events of one user at one time."""
    if held.requests is not None or users is None:
        return held.requests
    return tuples([users[:, None], held["time"][:, None]])[:, 0]


def _loss_gain(evaluator: Evaluator, gains: Array) -> Gain:
    """One user's events are not independent, so the variance is taken over users too, and the larger one counts."""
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
