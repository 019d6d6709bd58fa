"""Paired bootstrap over users: how much of a difference between two scorers is the luck of the held-out rows."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from coldrank.features.values import MISSING, Array
from coldrank_training.auc import Auc
from coldrank_training.metrics import Evaluator

Metric = Literal["auc", "gauc", "logloss"]
METRICS: tuple[Metric, ...] = ("auc", "gauc", "logloss")
DRAWS = 1000


def _counts(size: int) -> Iterator[Array]:
    """How often each of `size` units is in each resample. Every call gives the same, which is what pairs scorers."""
    random = np.random.default_rng(0)
    return (np.bincount(random.integers(size, size=size), minlength=size) for _ in range(DRAWS))


def _units(evaluator: Evaluator) -> Array:
    """Per row: its user's number, or a number of its own if it has no user."""
    own = np.arange(len(evaluator.labels))
    if evaluator.users is None:
        return own
    users = np.unique(evaluator.users, return_inverse=True)[1] + len(own)
    return np.unique(np.where(evaluator.users == MISSING, own, users), return_inverse=True)[1]


def resampled(evaluator: Evaluator, scores: Array, metric: Metric) -> Array:
    """The metric on each of `DRAWS` resamples of the users. Subtract two results for a paired difference."""
    if metric == "gauc":
        aucs, rows = evaluator.per_user(scores)
        if len(aucs):
            return np.array([np.average(aucs, weights=rows * counts) for counts in _counts(len(aucs))])
    units = _units(evaluator)
    draws = _counts(int(units.max()) + 1)
    if metric == "logloss":
        losses, weights = (
            np.bincount(units, evaluator.losses(scores) * evaluator.weights),
            np.bincount(units, evaluator.weights),
        )
        return np.array([(losses * counts).sum() / (weights * counts).sum() for counts in draws])
    auc = Auc(evaluator.labels, scores)
    return np.array([auc.overall(counts[units]) for counts in draws])


def interval(draws: Array) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return float(low), float(high)
