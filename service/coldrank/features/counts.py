"""Clicks and views per key, and the values that a model reads from them."""

from dataclasses import dataclass

import numpy as np

from coldrank.features.index import KeyIndex
from coldrank.features.values import Array

COUNTER_WIDTH = 3


@dataclass(frozen=True)
class Counts:
    index: KeyIndex
    totals: Array  # int64 [keys + 1, 2]: clicks and views; the last row is zero, for the keys that are not found

    @classmethod
    def of(cls, index: KeyIndex, totals: Array) -> "Counts":
        return cls(index, np.concatenate([totals, np.zeros((1, 2), np.int64)]))

    @classmethod
    def empty(cls) -> "Counts":
        return cls.of(KeyIndex(np.empty(0, np.int64)), np.empty((0, 2), np.int64))

    def read(self, keys: Array) -> Array:
        """int64 [n, 2] for keys [n]."""
        return self.totals.take(self.index.find(keys), axis=0)


def counter_values(counts: Array, prior: float) -> Array:
    """float32 [n, 3]: the click rate's log-odds against the prior, lightly and heavily smoothed, and a confidence.

    Raw counts would keep growing past anything seen in training; these level off.
    """
    clicks, views = counts.T.astype(np.float32)
    values = np.empty((len(counts), COUNTER_WIDTH), np.float32)
    for position, strength in enumerate((4.0, 40.0)):
        values[:, position] = np.log((clicks / prior + strength) / ((views - clicks) / (1 - prior) + strength))
    values[:, 2] = views / (views + 20)
    return values
