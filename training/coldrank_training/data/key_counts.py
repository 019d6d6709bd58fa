"""Sums by key, gathered over the parts of a log."""

import numpy as np

from coldrank.features.values import Array

_Run = tuple[Array, Array]


def _summed(keys: Array, values: Array) -> _Run:
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    return keys[starts], np.add.reduceat(values[order], starts, dtype=np.int64)


class KeyCounts:
    """Sorted runs, each under half as long as the one before, so that adding a part does not cost a pass over all."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._runs: list[_Run] = []

    def count(self, keys: Array) -> None:
        """Add 1 for each key, where the width is 1."""
        distinct, counts = np.unique(keys, return_counts=True)
        self.add(distinct, counts[:, None])

    def add(self, keys: Array, values: Array) -> None:
        """keys [n], values [n, width]."""
        if len(keys):
            self._runs.append(_summed(keys, values))
        while len(self._runs) > 1 and 2 * len(self._runs[-1][0]) >= len(self._runs[-2][0]):
            self._merge()

    def _merge(self) -> None:
        self._runs[-2:] = [_summed(*map(np.concatenate, zip(*self._runs[-2:], strict=True)))]

    def read(self, keys: Array) -> Array:
        """int64 [n, width]; zero for a key that was never added."""
        distinct, inverse = np.unique(keys, return_inverse=True)
        sums = np.zeros((len(distinct), self._width), np.int64)
        for known, values in self._runs:
            places = np.minimum(np.searchsorted(known, distinct), len(known) - 1)
            sums += values[places] * (known[places] == distinct)[:, None]
        return sums[inverse]

    def totals(self) -> _Run:
        """Every key in ascending order, and its sums."""
        while len(self._runs) > 1:
            self._merge()
        return self._runs[0] if self._runs else (np.empty(0, np.int64), np.empty((0, self._width), np.int64))
