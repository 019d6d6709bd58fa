"""Paired bootstrap over users: how much of a difference between two scorers is the luck of the held-out rows."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from coldrank.features.values import MISSING, Array
from coldrank_training.metrics import Judge

Metric = Literal["auc", "gauc", "logloss"]
METRICS: tuple[Metric, ...] = ("auc", "gauc", "logloss")
DRAWS = 1000


def _counts(size: int) -> Iterator[Array]:
    """How often each of `size` units is in each resample. Every call gives the same, which is what pairs scorers."""
    random = np.random.default_rng(0)
    return (np.bincount(random.integers(size, size=size), minlength=size) for _ in range(DRAWS))


def _units(judge: Judge) -> Array:
    """Per row: its user's number, or a number of its own if it has no user."""
    own = np.arange(len(judge.labels))
    if judge.users is None:
        return own
    users = np.unique(judge.users, return_inverse=True)[1] + len(own)
    return np.unique(np.where(judge.users == MISSING, own, users), return_inverse=True)[1]


def weighted_auc(labels: Array, ranks: Array, weights: Array) -> float:
    """`ranks` number the distinct scores in rising order. It is NaN if a class has no weight."""
    positive, negative = np.bincount(ranks, weights * labels), np.bincount(ranks, weights * (1 - labels))
    pairs = positive.sum() * negative.sum()
    return float((positive * (negative.cumsum() - negative / 2)).sum() / pairs) if pairs else np.nan


def resampled(judge: Judge, scores: Array, metric: Metric) -> Array:
    """The metric on each of `DRAWS` resamples of the users. Subtract two results for a paired difference."""
    if metric == "gauc":
        aucs, rows = judge.per_user(scores)
        if len(aucs):
            return np.array([np.average(aucs, weights=rows * counts) for counts in _counts(len(aucs))])
    units = _units(judge)
    draws = _counts(int(units.max()) + 1)
    if metric == "logloss":
        losses, weights = np.bincount(units, judge.losses(scores) * judge.weights), np.bincount(units, judge.weights)
        return np.array([(losses * counts).sum() / (weights * counts).sum() for counts in draws])
    ranks = np.unique(scores, return_inverse=True)[1]
    return np.array([weighted_auc(judge.labels, ranks, counts[units]) for counts in draws])


def interval(draws: Array) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return float(low), float(high)
