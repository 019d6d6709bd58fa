"""What the scores of `train.teacher_column` say about a click. They may be on any scale, so that is measured."""

import numpy as np
from scipy.special import logit, ndtr, ndtri

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.state import RankerScale
from coldrank.features.values import Array
from coldrank.spec import Spec
from coldrank_training.fitting.calibrate import matching_shift
from coldrank_training.fitting.positions import slope_and_terms

_QUANTILES = np.r_[0, ndtr(np.linspace(-4, 4, 129)), 1]  # of the scores, at which the curve has its points
_LEAST_SLOPE = 0.05  # so that the ranker's order is kept
_BEYOND_CHANCE = 4  # standard errors


def ranker_scale(spec: Spec, rows: Events) -> RankerScale | None:
    """Calibrated on the clicks of the rows that were shown, for a typical position."""
    if rows.teacher is None:
        return None
    scored, column = ~np.isnan(rows.teacher), spec.train.teacher_column
    shown = rows.take(scored & rows.views)
    if not len(shown) or not np.ptp(shown.labels):
        raise DataError(
            f"column {column!r}: needs a score on rows that were clicked and on rows that were shown and not clicked, "
            "to tell what its scores mean. Log it for those too, or leave out train.teacher_column"
        )
    points, heights = _curve(rows.teacher[scored].astype(np.float64))
    values = np.interp(shown["teacher"], points, heights)
    if np.ptp(values) and np.corrcoef(values, shown.labels)[0, 1] * np.sqrt(len(shown)) < -_BEYOND_CHANCE:
        raise DataError(
            f"column {column!r}: clicks get rarer as it rises, as they do with a rank or a distance. "
            "train.teacher_column needs a score that is higher for better items, so negate the column"
        )
    positions = shown.columns[spec.data.position][:, 0] if spec.data.position else np.zeros(len(shown))
    slope = max(slope_and_terms(values, positions, shown.labels)[0], _LEAST_SLOPE)
    logits = slope * heights + matching_shift(slope * values, shown.labels)
    return RankerScale(scores=tuple(points.tolist()), logits=tuple(logits.tolist()))


def _curve(scores: Array) -> tuple[Array, Array]:
    """Some of the scores in rising order, and for each a value that is about linear in the logit of a click.

    For a probability that is its logit. Any other score counts by its rank alone, as a quantile of the normal
    distribution. A line through a skewed score, such as an expected revenue, would give all the low ones one value.
    """
    scores = np.sort(scores)
    points = np.unique(np.quantile(scores, _QUANTILES, method="nearest"))
    if scores[0] >= 0 and scores[-1] <= 1:
        return points, logit(np.clip(points, 1e-7, 1 - 1e-7))
    ranks = (np.searchsorted(scores, points, "left") + np.searchsorted(scores, points, "right")) / 2
    return points, ndtri(ranks / len(scores))
