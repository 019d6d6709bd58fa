"""Turning logits into probabilities that match held-out rows."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit

from coldrank.features.values import Array

_PRIOR_WEIGHT = 2.0  # of a penalty that keeps the scale near 1. It matters only where there are few rows


def platt(logits: Array, labels: Array, offsets: Array | float = 0.0) -> tuple[float, float]:
    """The scale and shift of the logits with the least logloss. The scale stays positive, so no order changes."""
    logits, prior = logits.astype(np.float64), _PRIOR_WEIGHT / len(logits)

    def loss(fitted: Array) -> tuple[float, list[float]]:
        scale, shift = fitted
        z = logits * scale + shift + offsets
        errors = expit(z) - labels
        value = (np.logaddexp(0, z) - labels * z).mean() + prior * (scale - 1) ** 2 / 2
        return value, [(errors * logits).mean() + prior * (scale - 1), errors.mean()]

    scale, shift = minimize(loss, [1.0, 0.0], jac=True, bounds=[(0.05, 20), (None, None)], method="L-BFGS-B").x
    return float(scale), float(shift)


def matching_shift(logits: Array, labels: Array) -> float:
    """The shift of the logits that makes their mean probability the label rate. Both labels must occur."""
    logits, rate = logits.astype(np.float64), labels.mean(dtype=np.float64)
    reach = np.abs(logits).max() + 40
    return float(brentq(lambda shift: expit(logits + shift).mean() - rate, -reach, reach))


def calibration(logits: Array, labels: Array, negative_rate: Array | float) -> tuple[float, float]:
    """Keeping a negative with the chance w multiplies a row's odds by 1 / w, which the result undoes."""
    offsets = -np.log(negative_rate, dtype=np.float64)
    scale, shift = platt(logits, labels, offsets - offsets.mean())
    return scale, shift - float(offsets.mean())
