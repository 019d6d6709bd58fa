"""Negatives for a log that has only positives.

A *request* is one user, in one context, over one window of time. Its positives are the distinct items that they took in
the window. Its negatives are drawn from the items that existed by the window's end: some that the user had taken
before, some that were popular, and some evenly. Each row has the `chance` that its item was to be drawn, which training
undoes, so that a score is the probability that an active user takes the item within the window.
"""

from typing import NamedTuple

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.hashing import mix, salt
from coldrank.features.store import FeatureStore
from coldrank.features.values import MISSING, Array, take
from coldrank.spec import Spec

_FLATTENING = 0.75  # the power of an item's events that its chance follows
_NEVER = np.iinfo(np.int64).max


class Draws(NamedTuple):
    """Per request. An item that is drawn twice is kept once."""

    positives: int  # about this many at the most
    own: int
    popular: int
    even: int


class Window(NamedTuple):
    cut: int  # the events before this time are known
    start: int  # the moment of the request
    end: int


TRAINING = Draws(positives=16, own=16, popular=24, even=8)


def times_of(events: Events) -> Array:
    return np.zeros(len(events), np.int64) if events.times is None else events.times


def users_of(spec: Spec, events: Events) -> Array:
    return events.columns[spec.data.user_id][:, 0] if spec.data.user_id else np.full(len(events), MISSING)


class Sampler:
    """`store` has the catalog. `log` tells when each item first appeared, and what each user had taken by when."""

    def __init__(self, store: FeatureStore, log: Events) -> None:
        self._store, self._spec = store, store.spec
        self._item_id = store.spec.data.item_id or ""
        listed = np.r_[store.items.index.keys, store.changed_rows["item"].whole().index.keys]
        listed = listed[~store.is_deleted("item", listed)] if store.spec.data.items else listed[:0]
        self._catalog = np.union1d(listed, log.columns[self._item_id][:, 0])
        order = np.argsort(times_of(log), kind="stable")
        self._times, self._items = times_of(log)[order], self._items_of(log)[order]
        # An item of the items table that the log never has is taken to have been there all along.
        self._appeared = np.full(len(self._catalog), MISSING)
        self._appeared[self._items[::-1]] = self._times[::-1]
        self._users, users = np.unique(users_of(self._spec, log)[order], return_inverse=True)
        self._pairs, firsts = np.unique(users * len(self._catalog) + self._items, return_index=True)
        self._pair_times = np.where(self._users[users[firsts]] == MISSING, _NEVER, self._times[firsts])

    def _items_of(self, events: Events) -> Array:
        return np.searchsorted(self._catalog, events.columns[self._item_id][:, 0])

    def requests_of(self, events: Events) -> Array:
        """A key per row. Without a user id, rows belong together only by a request id."""
        keys, apart = users_of(self._spec, events), mix(np.arange(len(events)), salt("no user"))
        keys = np.where(keys == MISSING, apart if events.requests is None else events.requests, keys)
        for name in self._spec.columns("context"):
            for values in events.columns[name].T:
                keys = mix(keys, np.uint64(0)) + (
                    values.view(np.int64) if values.itemsize == 8 else values.view(np.int32)
                )
        return keys

    def has_past(self, events: Events, cut: int) -> Array:
        """bool [n]: the rows whose user has an event before the cut."""
        return np.isin(
            users_of(self._spec, events), self._users[self._pairs[self._pair_times < cut] // len(self._catalog)]
        )

    def draw(self, positives: Events, window: Window, draws: Draws, random: np.random.Generator) -> Events:
        """The requests of some of the log's events, each with its rows together. They have only raw columns."""
        size = len(self._catalog)
        keys, firsts, owners = np.unique(self.requests_of(positives), return_index=True, return_inverse=True)
        taken = np.unique(owners * size + self._items_of(positives))  # here and below, request * size + item
        kept_share = np.minimum(draws.positives / np.bincount(taken // size), 1)
        kept = taken[random.random(len(taken)) < kept_share[taken // size]]

        past = self._pairs[self._pair_times < window.cut]
        users = np.searchsorted(self._users, users_of(self._spec, positives)[firsts])
        starts = np.searchsorted(past, users * size)
        owned = np.searchsorted(past, (users + 1) * size) - starts
        existing = np.flatnonzero(self._appeared < window.end)
        lately = slice(*np.searchsorted(self._times, [2 * window.cut - window.end, window.end]))
        popularity = np.bincount(self._items[lately], minlength=size) ** _FLATTENING
        popularity /= popularity.sum()
        requests = np.arange(len(keys))[:, None] * size
        own = starts[:, None] + (random.random((len(keys), draws.own)) * owned[:, None]).astype(np.int64)
        drawn = [
            requests[owned > 0] + past[own[owned > 0]] % size,
            requests + random.choice(size, (len(keys), draws.popular), p=popularity),
            requests + random.choice(existing, (len(keys), draws.even)),
        ]
        negatives = np.setdiff1d(np.concatenate([each.ravel() for each in drawn]), taken)

        rows = np.union1d(kept, negatives)
        request, item = np.divmod(rows, size)
        is_own = np.isin(users[request] * size + item, past)
        missed = (1 - popularity[item]) ** draws.popular * (1 - 1 / len(existing)) ** draws.even
        missed *= (1 - is_own / np.maximum(owned[request], 1)) ** draws.own
        asking = {name: positives.columns[name] for name in self._spec.columns("user", "context")}
        # A positive's item comes from the catalog too, or whatever the log says differently would give it away.
        columns = take(asking, firsts[request]) | {self._item_id: self._catalog[item, None]}
        columns |= self._store.stored("item", self._catalog[item], names=list(self._store.items.columns))
        return Events.of(
            columns,
            np.isin(rows, kept),
            request=mix(keys, np.uint64(random.integers(2**63)))[request],
            chance=(1 - missed) / kept_share[request],
            time=None if positives.times is None else window.start,
        )
