"""The rows that events keep per key, and the values that a model reads from a plain counter's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from coldrank.errors import StoreError
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.values import Array
from coldrank.native.library import ffi, pointer

COUNTER_WIDTH = 3


@dataclass(frozen=True)
class Counts:
    index: KeyIndex
    totals: Array  # int64 [keys + 1, width], such as clicks and views; the last row is zero, for absent keys

    @classmethod
    def of(cls, index: KeyIndex, totals: Array) -> "Counts":
        return cls(index, np.concatenate([totals, np.zeros((1, totals.shape[1]), np.int64)]))

    @classmethod
    def empty(cls, width: int = 2) -> "Counts":
        return cls.of(KeyIndex(np.empty(0, np.int64)), np.empty((0, width), np.int64))

    def read(self, keys: Array) -> Array:
        """int64 [n, width] for keys [n]."""
        return self.totals.take(self.index.find(keys), axis=0)


@dataclass(frozen=True)
class Tallies:
    """One feature's rows as they are now: its table, under the changes since."""

    table: Counts
    changes: Layers

    def read(self, keys: Array) -> Array:
        return self.changes.over(keys, {"totals": self.table.read(keys)})["totals"]

    @cached_property
    def for_the_core(self) -> Any:
        """A `cr_rows`, which holds for as long as these tallies live."""
        tables = [(self.table.index, self.table.totals), *((t.index, t.columns["totals"]) for t in self.changes.tables)]
        self.check(any(rows.dtype != np.int64 or rows.ndim != 2 for _, rows in tables))
        layers = [(index.for_the_core, pointer(rows), rows.size, rows.shape[1]) for index, rows in tables]
        return ffi.new("cr_rows *", (len(layers), layers))

    @staticmethod
    def check(problem: int) -> None:
        """Raises `StoreError` unless `problem`, such as what a function of the core returned, is 0."""
        if problem:
            raise StoreError("the table of a timed feature is damaged; export the bundle again")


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
