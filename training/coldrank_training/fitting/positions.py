"""What the slot that a row was shown in does to its labels."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from coldrank.features.values import Array
from coldrank.heads import Head
from coldrank_training.models.network import POSITIONS

_OWN_BUCKETS = 32  # positions below this have a bucket each, and higher ones share four per doubling
_PRIOR_WEIGHT = 4.0  # of a penalty that keeps the slope near 1, and each position's term near 0
_MOST_ROWS = 200_000


def position_buckets(positions: Array) -> Array:
    """int32, of the same shape. A missing or negative position gets the last bucket."""
    far = _OWN_BUCKETS + 4 * np.log2(np.fmax(positions, _OWN_BUCKETS) / _OWN_BUCKETS)
    buckets = np.minimum(np.where(positions < _OWN_BUCKETS, positions, far), POSITIONS - 2)
    return np.where(positions >= 0, buckets, POSITIONS - 1).astype(np.int32)


def position_effects(heads: Sequence[Head], shares: Array, positions: Array, merits: Array | None) -> tuple[float, ...]:
    """The terms that training starts from, [POSITIONS, heads] row by row. A head that comes after another gets none.

    `merits` are the ranker's logits for the rows, with NaN where it gave none. A ranker puts its best at the top, so
    without them a slot also gets the credit for its items.
    """
    merits = np.zeros(len(shares)) if merits is None else merits
    effects, known = np.zeros((POSITIONS, len(heads))), ~np.isnan(merits)
    for at, head in enumerate(heads):
        if head.after is None:
            effects[:, at] = slope_and_terms(merits[known], positions[known], shares[known, at])[1]
    return tuple(effects.ravel().tolist())


def slope_and_terms(values: Array, positions: Array, shares: Array) -> tuple[float, Array]:
    """A logistic regression of the shares on the values, with a term for each bucket of positions.

    The terms have a mean of 0 over the rows.
    """
    rows = np.random.default_rng(0).permutation(len(values))[:_MOST_ROWS]
    values, buckets, shares = values[rows] - values.mean(), position_buckets(positions[rows]), shares[rows]

    def loss(fitted: Array) -> tuple[float, Array]:
        slope, shift, terms = fitted[0], fitted[1], fitted[2:]
        z = slope * values + shift + terms[buckets]
        errors, departures = expit(z) - shares, np.r_[slope - 1, 0, terms]
        total = (np.logaddexp(0, z) - shares * z).sum() + _PRIOR_WEIGHT * (departures @ departures) / 2
        gradient = np.r_[errors @ values, errors.sum(), np.bincount(buckets, errors, POSITIONS)]
        return total, gradient + _PRIOR_WEIGHT * departures

    start = np.r_[1, logit((shares.sum() + 1) / (len(shares) + 2)), np.zeros(POSITIONS)]
    fitted = minimize(loss, start, jac=True, method="L-BFGS-B").x
    return float(fitted[0]), fitted[2:] - fitted[2:][buckets].mean()
