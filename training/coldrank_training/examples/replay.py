"""A feature store that is fed a log's events up to one moment after another, as a server is fed its feedback."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.hashing import uniform
from coldrank.features.related import Recents
from coldrank.features.store import FeatureStore
from coldrank.features.values import MISSING, Array, stack, take
from coldrank_training.data.log import StoredLog
from coldrank_training.data.queue import Queue
from coldrank_training.examples.neighbours import neighbours_of

Store = TypeVar("Store", bound=FeatureStore)
Delays = Callable[[Array], Array | int]  # from the times of some rows, how late the feedback is for each
END = np.iinfo(np.int64).max


class Replay(Generic[Store]):
    """`events` come in order of time.

    A server keeps the neighbours of related items that it was trained with. Training finds them anew whenever the
    events have gone on by `refresh` microseconds, so that each row sees neighbours which knew nothing of it.
    """

    def __init__(self, store: Store, events: Iterable[Events], refresh: float | None = None) -> None:
        self._store, self._events, self._refresh = store, Queue(events), refresh
        self._refreshed = store.newest

    def before(self, moment: int) -> Store:
        """The store with every event of a smaller time. It never goes back."""
        for events in self._events.before(moment):
            self._feed(events)
        newest, since = self._store.newest, self._refreshed
        if self._refresh and newest is not None and (since is None or newest - since >= self._refresh):
            self._store, self._refreshed = with_neighbours(self._store), newest
        return self._store

    def _feed(self, events: Events) -> None:
        times, clicks = events["time"], events["label"]
        _, store = self._store.replay_counters(events.columns, times, clicks, events.views)
        if clicks.any():
            clicked = events.take(clicks)
            _, store = store.replay_histories(clicked.columns, clicked["time"], clicked["label"])
        self._store = replace(store, ties={})


def with_neighbours(store: Store) -> Store:
    """With those that the users' latest values give now."""
    found = {
        name: neighbours_of(*each.split(store.merged_counts([name])[name].totals), each.half_lives.max())
        for name, each in store.encoder.timed["pair"].items()
        if isinstance(each, Recents)
    }
    return replace(store, neighbours=found)


def as_seen(
    replay: Replay[Store],
    rows: Iterable[Events],
    delays: Delays,
    step_rows: int,
    *,
    timeless: float = 0.0,
    together: str | None = None,
) -> StoredLog:
    """The rows, each with the features of its own time, from the events that had arrived by then.

    They come back in the order of that arrival. The store moves on once in `step_rows` of them.
    The rows of a request, or else those that share the column `together`, all see what the first of them saw. The share
    `timeless` of them are scored as a request without a time is.
    """
    waiting = StoredLog.of(_by_arrival(part, delays, together) for part in rows)

    def parts() -> Iterator[Events]:
        for part in waiting.in_time_order():
            cuts, shown, pieces = part["time"], part["shown"], []
            has_time = uniform(cuts, 2) >= timeless
            for own in steps_of(cuts, step_rows):
                store = replay.before(int(cuts[own.start]))
                times = shown[own] if store.newest is None else np.where(has_time[own], shown[own], store.newest)
                pieces.append(store.completed(take(part.columns, own), times=times))
            columns = {name: stack([piece[name] for piece in pieces]) for name in pieces[0]}
            yield part.with_columns(columns).with_facts(time=shown)

    return StoredLog.of(parts())


def steps_of(keys: Array, size: int) -> list[slice]:
    """Runs of about `size` rows. `keys` are ascending, and rows with equal ones stay together."""
    starts = np.unique(np.searchsorted(keys, keys[::size])).tolist()
    return list(map(slice, starts, [*starts[1:], len(keys)]))


def _by_arrival(events: Events, delays: Delays, together: str | None) -> Events:
    """With, as their time, the one before which events had arrived."""
    groups = events.requests
    if groups is None and together:
        groups = np.where((keys := events.columns[together][:, 0]) == MISSING, events["time"], keys)
    asked = first_times(events["time"], groups)
    return events.with_facts(shown=events["time"], time=asked - delays(asked))


def first_times(times: Array, groups: Array | None) -> Array:
    """Per row, the earliest time in its group, such as the one at which its request was ranked."""
    if groups is None:
        return times
    _, owners = np.unique(groups, return_inverse=True)
    firsts = np.full(owners.max() + 1, END)
    np.minimum.at(firsts, owners, times)
    return np.asarray(firsts[owners])
