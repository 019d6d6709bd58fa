"""Running the features that events change, counters and histories, over a batch of events.

Such a feature keeps a row per key. An event sees that row as the events before it left it, except that consecutive
events of one time see none of each other: they were ranked together, before any of them could be clicked.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array


class Update(Protocol):
    def __call__(self, rows: Array, events: Array, start: Array, stop: Array) -> Array:
        """Each of `rows` after the events `events[start:stop]`, which are positions in the batch, oldest first."""


def counting(clicks: Array, views: Array) -> Update:
    """A row is a key's clicks and views."""

    def update(rows: Array, events: Array, start: Array, stop: Array) -> Array:
        sums = np.zeros((len(events) + 1, 2), np.int64)
        np.cumsum(np.stack([clicks[events], views[events]], axis=1), axis=0, out=sums[1:])
        return np.asarray(rows + sums[stop] - sums[start])

    return update


def counts_after(keys: Array, clicks: Array, views: Array, current: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The distinct keys of some events, and their clicks and views afterwards. `keys` is [n, L]."""
    present = keys != MISSING
    events, (distinct, owners) = present.nonzero()[0], np.unique(keys[present], return_inverse=True)
    added = np.stack([np.bincount(owners[each[events]], minlength=len(distinct)) for each in (clicks, views)], axis=1)
    return distinct, current(distinct) + added


def remembering(clicks: Array, values: Array) -> Update:
    """A row is the `values` of a user's latest clicks, newest first."""

    def update(rows: Array, events: Array, start: Array, stop: Array) -> Array:
        backwards = values[events, ::-1]
        kept = (backwards != MISSING) & clicks[events, None]
        stream, ends = np.r_[backwards[kept], MISSING], np.r_[0, np.cumsum(kept.sum(axis=1))]
        places = np.arange(rows.shape[1])
        older = places - (ends[stop] - ends[start])[:, None]
        newer = stream[np.maximum(ends[stop, None] - 1 - places, -1)]
        return np.where(older < 0, newer, np.take_along_axis(rows, np.maximum(older, 0), axis=1))

    return update


class Replayed(NamedTuple):
    events: Array  # for each key that an event has, the event's position in the batch
    seen: Array  # and the row that it saw there
    keys: Array  # the distinct keys
    rows: Array  # and their rows after the batch
    ties: Layers  # to be handed to the next batch


def replay(keys: Array, times: Array, current: Callable[[Array], Array], ties: Layers, update: Update) -> Replayed:
    """`keys` is [n, L], for n > 0 events in their order, and `current` gives some keys' rows before the batch.

    `ties` has, for keys whose latest events may share their time with this batch's first, that `time` and the row from
    `before` it.
    """
    present = keys != MISSING
    order = np.argsort(keys[present], kind="stable")
    keys, events = keys[present][order], present.nonzero()[0][order]
    moments, places = times[events], np.arange(len(keys))
    new_key, new_time = np.ones((2, len(keys)), bool)
    new_key[1:], new_time[1:] = keys[1:] != keys[:-1], moments[1:] != moments[:-1]
    key_start, tie_start = (np.maximum.accumulate(places * starts) for starts in (new_key, new_key | new_time))
    firsts, lasts, owners = places[new_key], places[np.roll(new_key, -1)], np.cumsum(new_key) - 1

    distinct = keys[firsts]
    rows = current(distinct)
    seen = update(rows[owners], events, key_start, tie_start)
    if ties.tables:
        earlier = ties.over(distinct, {"time": np.full((len(distinct), 1), MISSING), "before": rows})
        tied = (tie_start == key_start) & (earlier["time"][owners, 0] == moments)
        seen[tied] = earlier["before"][owners[tied]]
        if ties.tables[-1].columns["time"][0, 0] != times[-1]:
            ties = Layers()
    still = lasts[moments[lasts] == times[-1]]
    ties = ties.plus(Table(KeyIndex(keys[still]), {"time": moments[still, None], "before": seen[still]}))
    return Replayed(events, seen, distinct, update(rows, events, firsts, lasts + 1), ties)
