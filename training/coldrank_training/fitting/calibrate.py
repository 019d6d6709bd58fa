"""Turning logits into probabilities that match held-out rows."""

import math

import numpy as np
from scipy.special import expit

from coldrank.features.values import Array

_PULL = 2.0  # towards no change; it matters only where there are few rows


def platt(logits: Array, labels: Array) -> tuple[float, float]:
    """The scale and shift of the logits with the least logloss, by damped Newton steps. The order never changes."""
    inputs = np.stack([logits, np.ones_like(logits)], axis=1).astype(np.float64)
    start, pull = np.array([1.0, 0.0]), np.array([_PULL, 1e-3])
    fitted = start.copy()
    for _ in range(50):
        chances = expit((inputs * fitted).sum(axis=1))
        slope = (inputs * (chances - labels)[:, None]).sum(axis=0) + pull * (fitted - start)
        curvature = np.einsum("ni,nj->ij", inputs * (chances * (1 - chances))[:, None], inputs) + np.diag(pull)
        step = np.linalg.solve(curvature, slope)
        fitted -= step / max(1.0, float(np.abs(step).max()))
        if fitted[0] < 0.05:  # these rows contradict the model: keep its order, and fit the shift alone
            fitted[0], start[0], pull[0] = 0.05, 0.05, 1e12
        if np.abs(step).max() < 1e-6:
            break
    return float(fitted[0]), float(fitted[1])


def calibration(logits: Array, labels: Array, negative_rate: float) -> tuple[float, float]:
    """Keeping a share w of the negatives multiplies the odds by 1 / w, which ln w in the shift undoes."""
    scale, shift = platt(logits, labels)
    return scale, shift + math.log(negative_rate)
