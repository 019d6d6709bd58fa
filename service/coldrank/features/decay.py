"""Counters that fade.

A key's row holds the stamps of its first event, its last event and its last click. Then come the bits of float64
views and clicks for each half-life, as they stood at the last event. Events give the same row in any order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from coldrank.features.counts import Tallies
from coldrank.features.stamps import SECOND, stamps
from coldrank.features.values import MISSING, Array
from coldrank.native.library import core, ffi, pointer
from coldrank.spec import Counter
from coldrank.spec.durations import seconds_of

_FIRST, _LAST, _LAST_CLICK, _COUNTS = 0, 1, 2, 3
_MINUTE = 60.0 * SECOND  # ages below this are all much the same
_MEMORY = 4  # times the longest half-life: an event that long ago is as good as none


class Decay:
    """One counter's arithmetic. A model reads the logarithms of these, in this order:

    - per half-life, 1 + the views;
    - 1 + the minutes since the newest event that the store knows, which tells how far to trust the rest;
    - 1 + the minutes since the key's first event, and how recent its last event is;
    - if the log has labels, how recent its last click is, and per half-life 1 + the clicks and the smoothed odds of a
      click against the prior's.
    """

    def __init__(self, feature: Counter, prior: float | None) -> None:
        """`prior` is the label rate, or None for a log of positives."""
        self._half_lives = np.array([seconds_of(each) * SECOND for each in feature.half_lives])
        self._names, count = feature.half_lives, len(self._half_lives)
        self.row_width, self.width = _COUNTS + 2 * count, count + 3 if prior is None else 3 * count + 4
        self._prior, self._memory = prior or 0.0, _MEMORY * float(self._half_lives.max())
        self._strength = max(5.0, 0.4 / prior) if prior else 0.0  # views at the prior's rate that every key starts with
        rates, odds = (1 / self._half_lives).tolist(), (1 / prior, 1 / (1 - prior)) if prior else (0, 0)
        self._settings = ffi.new("cr_decay *", (count, bool(prior), rates, self._memory, *odds, self._strength))

    def _fading(self, elapsed: Array) -> Array:
        return np.asarray(np.exp2(np.maximum(elapsed, 0)[..., None] / -self._half_lives))

    def updated(
        self, keys: Array, times: Array, clicks: Array, views: Array, current: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """The distinct keys of some events, and their rows afterwards. `keys` is [n, L]."""
        events, places = ((keys != MISSING) & (clicks | views)[:, None]).nonzero()
        distinct, owners = np.unique(keys[events, places], return_inverse=True)
        old, moments, clicks = current(distinct), stamps(times[events]), clicks[events]
        rows = old.copy()
        rows[old[:, _FIRST] == 0, _FIRST] = np.iinfo(np.int64).max
        np.minimum.at(rows[:, _FIRST], owners, moments)
        np.maximum.at(rows[:, _LAST], owners, moments)
        np.maximum.at(rows[:, _LAST_CLICK], owners, moments * clicks)
        kept = np.tile(self._fading(rows[:, _LAST] - old[:, _LAST]), 2)
        counts, weights = old[:, _COUNTS:].view(np.float64) * kept, self._fading(rows[owners, _LAST] - moments)
        for column, added in enumerate(np.c_[weights * views[events, None], weights * clicks[:, None]].T):
            counts[:, column] += np.bincount(owners, added, len(distinct))
        rows[:, _COUNTS:] = counts.view(np.int64)
        return distinct, rows

    def values(self, tallies: Tallies, keys: Array, moments: Array, newest: int) -> Array:
        """float32 [n, width] for keys [n, L], whose counts add up. `moments` [n] or [1], and `newest`, are stamps.

        Counts fade only up to the newest event: that no later one is known does not mean that none happened.
        """
        if core is None:
            return np.log(self._in_numpy(tallies, keys, moments, newest), dtype=np.float32)
        values = np.empty((len(keys), self.width), np.float32)
        table, wanted = tallies.for_the_core, (pointer(np.ascontiguousarray(keys)), *keys.shape)
        when = pointer(moments), len(moments), newest
        tallies.check(core.cr_decayed(self._settings, table, *wanted, *when, pointer(values), values.size))
        return np.log(values, out=values)

    def explained(self, values: Array) -> dict[str, Any]:
        """One row of `values` as counts by half-life, and ages. An event that is as good as none has no age."""
        plain, count = np.exp(values.astype(np.float64)).tolist(), len(self._names)

        def counts(start: int) -> dict[str, float]:
            return {name: round(plain[start + at] - 1, 5) for at, name in enumerate(self._names)}

        def age(recency: float) -> float | None:
            return round(self._memory / _MINUTE / recency - 1, 3) if recency > 1 else None

        newest, first, last = plain[count : count + 3]
        ages = {"first": round(first - 1, 3) if first > 1 or last > 1 else None, "last": age(last)}
        found = {"views": counts(0)} | ({"clicks": counts(count + 4)} if self._prior else {})
        ages |= {"last_click": age(plain[count + 3])} if self._prior else {}
        return found | {"minutes_since": ages | {"newest_event": round(newest - 1, 3)}}

    def _in_numpy(self, tallies: Tallies, keys: Array, moments: Array, newest: int) -> Array:
        rows = tallies.read(keys.ravel()).reshape(*keys.shape, self.row_width)
        moments = np.broadcast_to(moments, len(keys))
        fading = self._fading(np.minimum(moments, newest)[:, None] - rows[:, :, _LAST])
        counts = (rows[:, :, _COUNTS:].view(np.float64) * np.tile(fading, 2)).sum(axis=1)
        views, clicks = np.split(counts, 2, axis=1)
        first = np.where(rows[:, :, _FIRST], rows[:, :, _FIRST], moments[:, None]).min(axis=1)

        def minutes(since: Array | int) -> Array:
            return np.asarray(1 + np.maximum(moments - since, 0) / _MINUTE)

        def recency(column: int) -> Array:
            return np.asarray(np.maximum(self._memory / _MINUTE / minutes(rows[:, :, column].max(axis=1)), 1))

        values = [1 + views, minutes(newest), minutes(first), recency(_LAST)]
        if self._prior:
            others = np.maximum(views - clicks, 0) / (1 - self._prior)
            odds = (clicks / self._prior + self._strength) / (others + self._strength)
            values += [recency(_LAST_CLICK), 1 + clicks, odds]
        return np.column_stack(values)
