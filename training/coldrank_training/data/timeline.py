"""Counters and histories. A row sees only what happened at strictly smaller times; ties see none of each other."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.counts import Counts
from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array
from coldrank.spec import Counter, Spec
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog


def _before(keys: Array, times: Array) -> tuple[Array, Array, Array]:
    """An order by key and time, and for each entry of it where its key starts and where its tie starts."""
    order = np.lexsort((times, keys))
    keys, times, places = keys[order], times[order], np.arange(len(order))
    new_key, new_time = np.ones(len(order), bool), np.ones(len(order), bool)
    new_key[1:], new_time[1:] = keys[1:] != keys[:-1], times[1:] != times[:-1]
    return order, np.maximum.accumulate(places * new_key), np.maximum.accumulate(places * (new_key | new_time))


def running_counts(keys: Array, labels: Array, times: Array) -> tuple[Array, Counts]:
    """For keys [n, L]: each row's earlier clicks and views [n, 2], and the totals after the last row."""
    rows, _ = np.nonzero(keys != MISSING)
    flat = keys[keys != MISSING]
    order, key_start, tie_start = _before(flat, times[rows])
    rows = rows[order]
    clicks = np.r_[0, np.cumsum(labels[rows], dtype=np.int64)]
    earlier = (clicks[tie_start] - clicks[key_start], tie_start - key_start)
    per_row = np.stack([np.bincount(rows, each, len(keys)) for each in earlier], axis=1).astype(np.int64)
    bounds = np.r_[np.unique(key_start), len(flat)]
    totals = np.stack([np.r_[np.diff(clicks[bounds]), 0], np.r_[np.diff(bounds), 0]], axis=1)
    return per_row, Counts(KeyIndex(flat[order][bounds[:-1]]), totals)


def _running_history(
    users: Array, values: Array, labels: Array, times: Array, length: int
) -> tuple[Array, Array, Array]:
    """Each row's earlier positive `values` [n, length], newest first; the users with any, and theirs at the end."""
    order, user_start, tie_start = _before(users, times)
    users, values = users[order], values[order][:, ::-1]
    kept = (values != MISSING) & ((labels[order] > 0) & (users >= 0))[:, None]
    stream, ends = np.r_[values[kept], MISSING], np.r_[0, np.cumsum(kept.sum(axis=1))]

    def latest(start: Array, stop: Array) -> Array:
        places = ends[stop, None] - 1 - np.arange(length)
        return np.asarray(stream[np.where(places >= ends[start, None], places, -1)])

    per_row = np.empty((len(users), length), np.int64)
    per_row[order] = latest(user_start, tie_start)
    bounds = np.r_[np.unique(user_start), len(users)]
    active = np.flatnonzero(np.diff(ends[bounds]))
    return per_row, users[bounds[active]], latest(bounds[active], bounds[active + 1])


def _followed(newer: Array, older: Array) -> Array:
    """Histories [n, length], each filled up with an older one."""
    places = np.arange(newer.shape[1]) - (newer != MISSING).sum(axis=1, keepdims=True)
    return np.where(places < 0, newer, np.take_along_axis(older, places, axis=1))


def _in_time_order(log: StoredLog) -> Iterator[Events]:
    """Stretches of about a part, none with a row earlier than the one before has. Two share a time only if it is all
    that both hold, so a tie of any size fits in memory."""
    if len(log) <= 2 * log.part_rows:
        yield log.read()
        return
    times = log.only(()).draw(100 * len(log) // log.part_rows, np.random.default_rng(0)).times
    marks = np.unique(np.sort(cast(Array, times))[100::100])

    def place(part: Events) -> Array:
        """Odd for a time that is a mark, and even for those between."""
        return np.add(*(np.searchsorted(marks, cast(Array, part.times), side) for side in ("left", "right")))

    for number, period in enumerate(log.dealt(2 * len(marks) + 1, place)):
        yield from period if number % 2 or not len(period) else [period.read()]


class _Past:
    """The counters and histories after the stretches of a log so far."""

    def __init__(self, spec: Spec, users: KeyIndex) -> None:
        self._spec, self._users = spec, users
        self._counters = {name: f.counter for name, f in spec.all_features().items() if isinstance(f, Counter)}
        self.sums = {name: KeyCounts(2) for name in self._counters}
        # The last row stays empty, for the rows without a user.
        self.histories = {n: np.full((len(users) + 1, h.length), MISSING) for n, h in spec.histories().items()}
        self._now: int | None = None
        self._waiting: list[tuple[str, Array, Array]] = []  # what the stretches that end at `_now` add

    def settle(self) -> None:
        for name, keys, values in self._waiting:
            if name in self.sums:
                self.sums[name].add(keys, values)
            else:
                self.histories[name][keys] = _followed(values, self.histories[name][keys])
        self._waiting.clear()

    def added_to(self, log: Events) -> Events:
        times, columns = cast(Array, log.times), dict(log.columns)
        if times.min() != self._now:
            self.settle()
        self._now = times.max()
        for name, operands in self._counters.items():
            keys = tuples([columns[operand] for operand in operands])
            within, added = running_counts(keys, log.labels, times)
            columns[name] = within + self.sums[name].read(keys.ravel()).reshape(*keys.shape, 2).sum(axis=1)
            self._waiting.append((name, added.index.keys, added.totals[:-1]))
        for name, history in self._spec.histories().items():
            who = self._users.find(columns[self._spec.data.user_id or ""][:, 0])
            within, active, latest = _running_history(who, columns[history.history], log.labels, times, history.length)
            columns[name] = _followed(within, self.histories[name][who])
            self._waiting.append((name, active, latest))
        return replace(log, columns=columns)


@dataclass(frozen=True)
class Timeline:
    log: StoredLog  # with a column for each counter and history
    users: Table  # with the histories after the log's last row
    counts: dict[str, Counts]  # likewise

    @classmethod
    def of(cls, spec: Spec, log: StoredLog, users: Table) -> "Timeline":
        """`users` has every user of the log."""
        past = _Past(spec, users.index)
        if past.sums or past.histories:
            log = StoredLog.of(map(past.added_to, _in_time_order(log)))
            past.settle()
        totals = {name: each.totals() for name, each in past.sums.items()}
        counts = {name: Counts(KeyIndex(keys), np.r_[values, [[0, 0]]]) for name, (keys, values) in totals.items()}
        latest = {name: history[:-1] for name, history in past.histories.items()}
        return cls(log, Table(users.index, users.columns | latest), counts)
