"""Related items: how a candidate goes with the user's latest positives.

A user's row holds the keys of their latest distinct values, newest first, and then the stamps of those. Events give the
same row in any order. Which values go together is learned in training, and kept as each value's `Neighbours`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from coldrank.features.counts import Tallies
from coldrank.features.index import KeyIndex
from coldrank.features.stamps import SECOND, stamps
from coldrank.features.values import MISSING, Array
from coldrank.native.library import core, ffi, pointer
from coldrank.spec import Related
from coldrank.spec.durations import seconds_of

_SCALE = 20  # of a similarity, so that the logarithm tells the usual ones apart


@dataclass(frozen=True)
class Neighbours:
    index: KeyIndex = field(default_factory=lambda: KeyIndex(np.empty(0, np.int64)))
    # int32 and float32 [values, K]: the most similar values' positions in the index, or -1, and their similarities
    others: Array = field(default_factory=lambda: np.empty((0, 1), np.int32))
    similarities: Array = field(default_factory=lambda: np.empty((0, 1), np.float32))

    @cached_property
    def for_the_core(self) -> Any:
        """A `cr_neighbours`, which holds for as long as these neighbours live."""
        others, similarities = self.others, self.similarities
        Tallies.check(others.dtype != np.int32 or similarities.dtype != np.float32)
        Tallies.check(others.ndim != 2 or others.shape != similarities.shape)
        fields = self.index.for_the_core, pointer(others), pointer(similarities), others.size, others.shape[1]
        return ffi.new("cr_neighbours *", fields)


class Recents:
    """One `related` feature's arithmetic. A model reads, per half-life, the candidate's similarities to the user's
    values, summed with weights that fade. Last comes the largest similarity."""

    def __init__(self, feature: Related) -> None:
        self._length, self._names = feature.length, feature.half_lives
        self.half_lives = np.array([seconds_of(each) * SECOND for each in feature.half_lives])
        self.row_width, self.width = 2 * feature.length, len(self.half_lives) + 1
        rates = (1 / self.half_lives).tolist()
        self._settings = ffi.new("cr_recents *", (len(rates), feature.length, rates, _SCALE))

    def split(self, rows: Array) -> tuple[Array, Array]:
        """Keys and stamps, both [users, length]. A place whose stamp is 0 is empty."""
        return rows[:, : self._length], rows[:, self._length :]

    def updated(
        self, users: Array, values: Array, times: Array, clicks: Array, current: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """The distinct users who clicked in some events, and their rows afterwards."""
        counted = clicks & (users != MISSING) & (values != MISSING)
        distinct, owners = np.unique(users[counted], return_inverse=True)
        old_keys, old_stamps = self.split(current(distinct))
        held = old_stamps > 0
        owners, keys = np.r_[held.nonzero()[0], owners], np.r_[old_keys[held], values[counted]]
        moments = np.r_[old_stamps[held], stamps(times[counted])]
        order = np.lexsort((-moments, keys, owners))
        latest = order[_starts(owners[order], keys[order])]
        latest = latest[np.lexsort((-moments[latest], owners[latest]))]
        places = np.arange(len(latest)) - np.searchsorted(owners[latest], owners[latest])
        latest, places = latest[places < self._length], places[places < self._length]
        rows = np.zeros((len(distinct), self.row_width), np.int64)
        rows[owners[latest], places], rows[owners[latest], self._length + places] = keys[latest], moments[latest]
        return distinct, rows

    def values(
        self, tallies: Tallies, neighbours: Neighbours, users: Array, keys: Array, moments: Array, newest: int
    ) -> Array:
        """float32 [n, width] for candidates' `keys` [n]. `users`, and the stamps `moments`, are each [n] or [1].

        Weights fade only up to the stamp `newest`.
        """
        if core is None:
            return np.log1p(self._in_numpy(tallies, neighbours, users, keys, np.minimum(moments, newest)))
        sums = np.empty((len(keys), self.width), np.float32)
        tables = tallies.for_the_core, neighbours.for_the_core
        askers = pointer(np.ascontiguousarray(users)), len(users), pointer(moments), len(moments), newest
        candidates = pointer(np.ascontiguousarray(keys)), len(keys)
        tallies.check(core.cr_related(self._settings, *tables, *askers, *candidates, pointer(sums), sums.size))
        return np.log1p(sums, out=sums)

    def explained(self, values: Array) -> dict[str, Any]:
        """One row of `values` as similarities."""
        *sums, largest = (np.expm1(values.astype(np.float64)) / _SCALE).round(5).tolist()
        return {"sums": dict(zip(self._names, sums, strict=True)), "largest": largest}

    def _in_numpy(self, tallies: Tallies, neighbours: Neighbours, users: Array, keys: Array, moments: Array) -> Array:
        users, moments = np.broadcast_to(users, len(keys)), np.broadcast_to(moments, len(keys))
        firsts = np.flatnonzero(_starts(users, moments))  # neighbouring rows of one request share the work
        own, times = self.split(tallies.read(users[firsts]))
        weights = np.exp2(np.maximum(moments[firsts, None] - times, 0)[:, :, None] / -self.half_lives)
        weights *= _SCALE / np.sqrt(weights.sum(axis=1, keepdims=True) + 1)
        recent, candidates = np.where(times > 0, neighbours.index.find(own), -1), neighbours.index.find(keys)
        sums = np.empty((len(keys), self.width), np.float32)
        for values, weight, (start, stop) in zip(recent, weights, pairwise([*firsts, len(keys)]), strict=True):
            sums[start:stop] = _added_up(neighbours, values[values >= 0], weight[values >= 0], candidates[start:stop])
        return sums


def _starts(first: Array, second: Array) -> Array:
    """bool [n]: where a pair differs from the one before it."""
    starts = np.ones(len(first), bool)
    starts[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return starts


def _added_up(neighbours: Neighbours, recent: Array, weights: Array, candidates: Array) -> Array:
    """One request's sums. The user's `recent` values and the `candidates` are positions in the neighbours' index."""
    distinct, places = np.unique(candidates, return_inverse=True)
    others, similarities = neighbours.others[recent], neighbours.similarities[recent]
    sources, ranks = ((others >= 0) & np.isin(others, distinct)).nonzero()
    targets, found = np.searchsorted(distinct, others[sources, ranks]), similarities[sources, ranks]
    totals = np.zeros((len(distinct), weights.shape[1] + 1))
    np.add.at(totals[:, :-1], targets, weights[sources] * found[:, None])
    np.maximum.at(totals[:, -1], targets, _SCALE * found)
    return np.asarray(totals[places])
