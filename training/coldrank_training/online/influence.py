"""Bounding any one user's weight in what is learned, and in the gate."""

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.values import MISSING, Array, Columns

_SHARE = 0.02  # of the recent events, that one user may have
_LEAST = 3  # times the median user's events, that one user may always have
_MEMORY = 50_000  # events, over which a user's count fades to 1 / e


def with_events(recent: Columns, users: Array) -> Columns:
    """Each user's fading count of events, as `users` and `counts`, after these further ones."""
    kept = np.exp(-len(users) / _MEMORY)
    users = users[users != MISSING]
    keys, owners = np.unique(np.r_[recent.get("users", users[:0]), users], return_inverse=True)
    counts = np.bincount(owners, np.r_[kept * recent.get("counts", np.empty(0)), np.ones(len(users))], len(keys))
    return {"users": keys[counts >= 0.5], "counts": counts[counts >= 0.5]}


def admitted(recent: Columns, events: Events, users: Array) -> Array:
    """bool [n]: a sample in which no user is past their share.

    Someone at k times the limit keeps 1 / k of it, so a heavy user still counts and a bot hardly does. The draw goes by
    the event's id, so a late click is kept if its impression was.
    """
    counts = recent["counts"]
    if not len(counts):
        return np.ones(len(users), bool)
    limit = counts.max()
    for _ in range(20):  # the share is of the events that are left
        limit = max(_LEAST * np.median(counts), _SHARE * np.minimum(counts, limit).sum())
    places = np.minimum(np.searchsorted(recent["users"], users), len(counts) - 1)
    chances = np.where(recent["users"][places] == users, (limit / counts[places]) ** 2, 1)
    kept, heavy = np.ones(len(users), bool), np.flatnonzero(chances < 1)
    kept[heavy] = events.take(heavy).draws(seed=0) < chances[heavy]
    return kept
