"""A paired bootstrap: how much of a difference between two scorers is the luck of the held-out rows."""

from collections.abc import Iterator

import numpy as np
import torch

from coldrank.features.values import MISSING, Array
from coldrank.heads import main_scores
from coldrank_training.auc import Auc
from coldrank_training.fitting.encoded import encode_log
from coldrank_training.fitting.fit import logits_of
from coldrank_training.metrics import Evaluator
from coldrank_training.ranking_metrics import main_metrics
from coldrank_training.run import Run
from coldrank_training.selection.record import Lead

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


def resampled(evaluator: Evaluator, scores: Array, metric: str) -> Array:
    """A field of `Quality` on each of `DRAWS` resamples. Subtract two results for a paired difference.

    Requests are resampled for a figure within requests, and otherwise users.
    """
    scores = main_scores(scores)
    if (figures := evaluator.per_request(scores).get(metric)) is not None:
        return np.array([np.average(figures, weights=counts) for counts in _counts(len(figures))])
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
    auc, own = Auc(evaluator.labels, scores), evaluator.order_weights
    return np.array([auc.overall(counts[units] * own) for counts in draws])


def interval(draws: Array) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return float(low), float(high)


def lead_of(run: Run, baseline: Run) -> Lead:
    """On the validation rows, which neither run may have learned, and in the metric that fits the log."""
    log, (metric, _) = run.holdouts["valid"], main_metrics(run.summary.quality["valid"])
    evaluator, draws, figures = Evaluator.of(log, run.snapshot.spec), [], []
    for each in (run, baseline):
        scores = logits_of(each.model.probabilities, encode_log(each.snapshot, log, torch.device("cpu")))
        draws.append(resampled(evaluator, scores, metric))
        figures.append(getattr(each.summary.quality["valid"], metric))
    return Lead(metric=metric, difference=figures[0] - figures[1], interval=interval(draws[0] - draws[1]))
