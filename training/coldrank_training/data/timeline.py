"""Counters and histories. A row sees only what happened at strictly smaller times; ties see none of each other."""

from dataclasses import replace

import numpy as np

from coldrank.features.counts import Counts
from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array, Columns
from coldrank.spec import Counter, Spec
from coldrank_training.data.log import Log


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


def running_history(users: Array, values: Array, labels: Array, times: Array, length: int) -> tuple[Array, Table]:
    """Each row's earlier positive `values` [n, length], newest first, and each user's after the last row."""
    order, user_start, tie_start = _before(users, times)
    users, values = users[order], values[order][:, ::-1]
    kept = (values != MISSING) & ((labels[order] > 0) & (users != MISSING))[:, None]
    stream, ends = np.r_[values[kept], MISSING], np.r_[0, np.cumsum(kept.sum(axis=1))]

    def latest(start: Array, stop: Array) -> Array:
        places = ends[stop, None] - 1 - np.arange(length)
        return np.asarray(stream[np.where(places >= ends[start, None], places, -1)])

    per_row = np.empty((len(users), length), np.int64)
    per_row[order] = latest(user_start, tie_start)
    bounds = np.r_[np.unique(user_start), len(users)]
    return per_row, Table(KeyIndex(users[bounds[:-1]]), {"": latest(bounds[:-1], bounds[1:])})


def with_past(spec: Spec, log: Log, users: Table) -> tuple[Log, Table, dict[str, Counts]]:
    """The log with a column for each counter and history, and their values after its last row."""
    if log.times is None:
        return log, users, {}
    columns: Columns = {}
    counts, latest = {}, {}
    for name, feature in spec.all_features().items():
        if isinstance(feature, Counter):
            keys = tuples([log.columns[operand] for operand in feature.counter])
            columns[name], counts[name] = running_counts(keys, log.labels, log.times)
    for name, history in spec.histories().items():
        who, what = log.columns[spec.data.user_id or ""][:, 0], log.columns[history.history]
        columns[name], last = running_history(who, what, log.labels, log.times, history.length)
        latest[name] = last.read("", last.index.find(users.index.keys))
    return replace(log, columns=log.columns | columns), Table(users.index, users.columns | latest), counts
