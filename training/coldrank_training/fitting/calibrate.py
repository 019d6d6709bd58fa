"""Turning logits into predictions that match held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import brentq, minimize
from scipy.special import expit

from coldrank.features.encoder import Tensors
from coldrank.features.values import Array
from coldrank_training.models import Network

_PRIOR_WEIGHT = 2.0  # of a penalty that keeps the scale near 1. It matters only where there are few rows
_TINY = 1e-9


def platt(
    logits: Array, labels: Array, offsets: Array | float = 0.0, weights: Array | None = None, reach: Array | None = None
) -> tuple[float, float]:
    """The scale and shift of the logits with the least logloss. The scale stays positive, so no order changes.

    `reach` is each row's probability of the label that this one comes after, which multiplies the prediction.
    """
    logits, prior = logits.astype(np.float64), _PRIOR_WEIGHT / len(logits)

    def loss(fitted: Array) -> tuple[float, list[float]]:
        scale, shift = fitted
        z = logits * scale + shift + offsets
        if reach is None:
            losses, errors = np.logaddexp(0, z) - labels * z, expit(z) - labels
        else:
            chance = np.clip(reach * expit(z), _TINY, 1 - _TINY)
            losses = -labels * np.log(chance) - (1 - labels) * np.log1p(-chance)
            errors = (chance - labels) * expit(-z) / (1 - chance)
        value, by_scale, by_shift = (np.average(each, weights=weights) for each in (losses, errors * logits, errors))
        return value + prior * (scale - 1) ** 2 / 2, [by_scale + prior * (scale - 1), by_shift]

    start = [1.0, 0.0 if reach is None else matching_shift(logits + offsets, labels, weights, reach)]
    scale, shift = minimize(loss, start, jac=True, bounds=[(0.05, 20), (None, None)], method="L-BFGS-B").x
    return float(scale), float(shift)


def matching_shift(logits: Array, labels: Array, weights: Array | None = None, reach: Array | None = None) -> float:
    """The shift of the logits that makes the mean prediction the mean label."""
    logits, factors = logits.astype(np.float64), np.ones(len(logits)) if reach is None else reach
    most = np.average(factors, weights=weights)
    rate = np.clip(np.average(labels.astype(np.float64), weights=weights), _TINY * most, (1 - _TINY) * most)
    bound = np.abs(logits).max() + 40
    return float(brentq(lambda by: np.average(factors * expit(logits + by), weights=weights) - rate, -bound, bound))


def calibration(
    logits: Array, labels: Array, negative_rate: Array | float, known: Array | float = 0.0
) -> tuple[float, float]:
    """Keeping a negative with the chance w multiplies a row's odds by 1 / w, which the result undoes.

    `known` is a further part of each logit, which is not scaled.
    """
    offsets = -np.log(negative_rate, dtype=np.float64)
    scale, shift = platt(logits, labels, offsets - offsets.mean() + known)
    return scale, shift - float(offsets.mean())


@dataclass(frozen=True)
class Calibration:
    """Each has a value per head."""

    scales: Array
    shifts: Array
    position_shifts: Array  # what the positions' terms must add, so that the logits stay calibrated with them too

    @classmethod
    def of(
        cls,
        model: Network,
        logits: Array,
        targets: Tensors,
        negative_rate: float,
        scales: Sequence[float] | None = None,
    ) -> "Calibration":
        """From the logits of some rows, and their `targets_of`. With `scales`, only the shifts are fitted.

        A scale is fitted with the positions' terms in place, or it would take on what they explain. A shift is fitted
        without them, so that served predictions have the mean of the labels.
        """
        shown = targets["shown"][:, 0] > 0 if "shown" in targets else slice(None)
        logits, labels = logits.reshape(len(logits), -1)[shown].astype(np.float64), targets["label"][shown]
        kept = np.exp(-targets["offset"][shown, 0].astype(np.float64)) if "offset" in targets else negative_rate
        weights = np.where(labels[:, 0] > 0, 1.0, 1 / kept)
        terms = np.zeros_like(logits)
        if model.position is not None:
            terms = model.position.detach().cpu().numpy()[targets["position"][shown, 0]]
        fitted, placed, served = [], list[Array](), list[Array]()
        for at, head in enumerate(model.heads):
            z, own, term = logits[:, at], labels[:, at], terms[:, at]
            reach, served_reach = (None, None) if head.after is None else (placed[head.after], served[head.after])
            is_silent = at > 0 and not np.ptp(own)  # these rows say nothing about this label's level
            if is_silent:
                scale, shift = model.calibration.reshape(2, -1)[:, at].tolist()
            elif at:
                scale = scales[at] if scales else platt(z, own, term, weights * head.scale.weight, reach)[0]
                shift = matching_shift(z * scale + term, own, weights, reach)
            elif scales:
                scale, shift = scales[0], matching_shift(z * scales[0] + term - np.log(kept), own)
            else:
                scale, shift = calibration(z, own, kept, term)
            is_settled = is_silent or model.position is None
            served_shift = shift if is_settled else matching_shift(z * scale, own, weights, served_reach)
            fitted.append((scale, served_shift, shift - served_shift))
            if at < len(model.heads) - 1:
                placed.append(expit(z * scale + term + shift) * (1 if reach is None else reach))
                served.append(expit(z * scale + served_shift) * (1 if served_reach is None else served_reach))
        return cls(*np.array(fitted).T)

    def predictions(self, model: Network, logits: Array) -> Array:
        """What the model would serve for these logits of its own, were it calibrated so."""
        return model.predictions(torch.from_numpy(logits.astype(np.float64) * self.scales + self.shifts)).numpy()

    @torch.no_grad()
    def apply_to(self, model: Network) -> None:
        model.calibration.copy_(torch.tensor(np.stack([self.scales, self.shifts])).view_as(model.calibration))
        if model.position is not None:
            model.position.add_(torch.tensor(self.position_shifts).to(model.position))
