"""`rank_by`: one value to rank by, out of a model's predictions for several labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coldrank.errors import RequestError, shown, suggest
from coldrank.features.values import Array

_SMALLEST = 1e-30  # that a prediction counts as in a product, so that any power of it is a number
_LARGEST_WEIGHT = 1e100


@dataclass(frozen=True, slots=True)
class Blend:
    weights: Array  # float64, one per label
    is_product: bool

    @classmethod
    def of(cls, rank_by: Any, labels: Sequence[str]) -> "Blend":
        """Raises `RequestError`."""
        if not isinstance(rank_by, dict) or list(rank_by) not in (["sum"], ["product"]):
            expected = '{"sum": {LABEL: weight, ...}} or {"product": {LABEL: exponent, ...}}'
            raise RequestError("rank_by", f"expected {expected}, got {shown(rank_by)}")
        if not labels:
            raise RequestError("rank_by", "this model was trained without a label, so it has none to rank by")
        [(form, given)] = rank_by.items()
        if not isinstance(given, dict) or not given:
            raise RequestError(f"rank_by.{form}", f"expected an object with a number per label, got {shown(given)}")
        weights = np.zeros(len(labels))
        for name, weight in given.items():
            field = f"rank_by.{form}.{name}"[:200]
            if name not in labels:
                hint = suggest(str(name), labels)
                raise RequestError(field, f"the model has no such objective{hint}; it has {', '.join(labels)}")
            is_number = isinstance(weight, int | float | np.number) and not isinstance(weight, bool)
            if not is_number or not abs(weight) <= _LARGEST_WEIGHT:
                raise RequestError(field, f"expected a finite number, got {shown(weight)}")
            weights[labels.index(name)] = weight
        return cls(weights, form == "product")

    def __call__(self, predictions: Array, bids: Array | None = None) -> Array:
        """float64 [N], from [N] or [N, labels]. Each value follows from its own row alone, to the last bit."""
        terms = predictions.reshape(len(predictions), len(self.weights)).T.astype(np.float64, order="C")
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_product:
                np.log(np.maximum(terms, _SMALLEST, out=terms), out=terms)
            terms *= self.weights[:, None]
            values: Array = sum(terms[1:], terms[0])  # numpy's own sum takes another order for a single candidate
            values = np.exp(values) if self.is_product else values
            values = values if bids is None else values * bids
        if not np.isfinite(values).all():
            raise RequestError("rank_by", "gives a value that is too large for a number; use smaller weights or bids")
        return values
