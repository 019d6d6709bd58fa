"""Related items: how a candidate goes with the user's latest positives.

A user's row holds the keys of their latest distinct values, newest first, and then the stamps of those. Events give the
same row in any order. Which values go together is learned in training, and kept as each value's `Neighbours`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from coldrank.features.counts import Tallies
from coldrank.features.index import KeyIndex
from coldrank.features.stamps import SECOND, stamps
from coldrank.features.values import MISSING, Array
from coldrank.native.library import core, ffi
from coldrank.spec import Related
from coldrank.spec.durations import seconds_of

_SCALE = 20  # of a similarity, so that the logarithm tells the usual ones apart


@dataclass(frozen=True)
class Neighbours:
    index: KeyIndex = field(default_factory=lambda: KeyIndex(np.empty(0, np.int64)))
    # int32 and float32 [values, K]: the most similar values' positions in the index, or -1, and their similarities
    others: Array = field(default_factory=lambda: np.empty((0, 1), np.int32))
    similarities: Array = field(default_factory=lambda: np.empty((0, 1), np.float32))


class Recents:
    """One `related` feature's arithmetic. A model reads, per half-life, the candidate's similarities to the user's
    values, summed with weights that fade. Last comes the largest similarity."""

    def __init__(self, feature: Related) -> None:
        self._length = feature.length
        self.half_lives = np.array([seconds_of(each) * SECOND for each in feature.half_lives])
        self.row_width, self.width = 2 * feature.length, len(self.half_lives) + 1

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

    def values(self, tallies: Tallies, neighbours: Neighbours, users: Array, keys: Array, moments: Array) -> Array:
        """float32 [n, width] for candidates' `keys` [n]. `users`, and the stamps `moments`, are each [n] or [1]."""
        bounds = np.array([0, len(keys)])
        if len(users) > 1 or len(moments) > 1:  # neighbouring rows of one request share the work
            users, moments = np.broadcast_arrays(users, moments)
            firsts = np.flatnonzero(_starts(users, moments))
            users, moments, bounds = users[firsts], moments[firsts], np.r_[firsts, len(keys)]
        own, times = self.split(tallies.read(users))
        weights = np.exp2(np.maximum(moments[:, None] - times, 0)[:, :, None] / -self.half_lives)
        weights *= _SCALE / np.sqrt(weights.sum(axis=1, keepdims=True) + 1)
        recent, candidates = np.where(times > 0, neighbours.index.find(own), -1), neighbours.index.find(keys)
        sums = np.zeros((len(keys), self.width), np.float32)
        (_add_up if core else _add_up_in_numpy)(neighbours, recent, weights, bounds, candidates, sums)
        sums[:, -1] *= _SCALE
        return np.log1p(sums, out=sums)


def _starts(first: Array, second: Array) -> Array:
    """bool [n]: where a pair differs from the one before it."""
    starts = np.ones(len(first), bool)
    starts[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return starts


def _add_up(
    neighbours: Neighbours, recent: Array, weights: Array, bounds: Array, candidates: Array, sums: Array
) -> None:
    """Request r has the user's values `recent[r]`, and the candidates from `bounds[r]` to `bounds[r + 1]`."""
    problem = core.cr_related(
        ffi.from_buffer("int32_t[]", neighbours.others),
        ffi.from_buffer("float[]", neighbours.similarities),
        min(neighbours.others.size, neighbours.similarities.size),
        neighbours.others.shape[1],
        ffi.from_buffer("int32_t[]", recent),
        ffi.from_buffer("double[]", np.ascontiguousarray(weights)),
        *weights.shape,
        ffi.from_buffer("int64_t[]", bounds),
        ffi.from_buffer("int32_t[]", candidates),
        len(candidates),
        ffi.from_buffer("float[]", sums),
    )
    Tallies.check(problem)


def _add_up_in_numpy(
    neighbours: Neighbours, recent: Array, weights: Array, bounds: Array, candidates: Array, sums: Array
) -> None:
    for own, own_weights, start, stop in zip(recent, weights, bounds, bounds[1:], strict=False):
        distinct, places = np.unique(candidates[start:stop], return_inverse=True)
        others, similarities = neighbours.others[own[own >= 0]], neighbours.similarities[own[own >= 0]]
        sources, ranks = ((others >= 0) & np.isin(others, distinct)).nonzero()
        targets, found = np.searchsorted(distinct, others[sources, ranks]), similarities[sources, ranks]
        totals = np.zeros((len(distinct), sums.shape[1]))
        np.add.at(totals[:, :-1], targets, own_weights[own >= 0][sources] * found[:, None])
        np.maximum.at(totals[:, -1], targets, found)
        sums[start:stop] = totals[places]
