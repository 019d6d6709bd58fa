"""Checkpoints of the counters, kept in the live state, so that a start does not have to read every event.

Rows and histories need none, since the store keeps just the latest of each. Counters start from a training log's
totals, so a checkpoint serves the models that share those: a run's bundle, and every version learned from it.
The recent items of a `related` feature are kept as a counter's rows are.
"""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import RootModel
from xxhash import xxh3_64_hexdigest

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.hashing import tuples
from coldrank.features.values import MISSING, Array
from coldrank.live.event_log import from_bytes, last_deletion, to_bytes
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Store
from coldrank.spec import Strict, is_timed

LEAST_WORK = 50_000  # between two checkpoints, in events
_KEPT = 8  # lineages
_INDEX = "checkpoints"
# The columns of a row. The owner is the user whom the key is about, if any, as the counters know them.
_KEY, _OWNER, _IS_ALIAS, _TOTALS = 0, 1, 2, slice(3, None)
_PLAIN_WIDTH = 5  # of a plain counter's row, and so of any whose checkpoint does not say


class _Entry(Strict):
    position: int
    keys: int
    trained_at: float | None  # as it was first seen, since a bundle of format 1 may go by a file's time


_Index = RootModel[dict[str, _Entry]]


class _Checkpoint(NamedTuple):
    position: int
    newest: int | None  # the feature store's
    rows: dict[str, Array]  # per counter: one for each key that feedback has touched


def _lineage(snapshot: FeatureSnapshot, store: Store) -> str:
    origin, encoder = snapshot.origin, snapshot.encoder
    elsewhere = (origin.store, origin.position) if origin.store not in (None, store.id) else None
    facts: tuple[object, ...] = origin.last_time, encoder.statistics.prior, encoder.counters, elsewhere
    features = {name: encoder.features[name] for name in encoder.tallied}
    if timed := {
        name: each.model_dump_json(exclude_defaults=True) for name, each in features.items() if is_timed(each)
    }:
        facts += (timed,)
    if snapshot.activity:  # it tells apart two logs of positives that end together, since those have one prior
        facts += (len(snapshot.activity.items), float(snapshot.activity.totals[:, :2].sum()))
    return f"counters {xxh3_64_hexdigest(repr(facts).encode())}"


def _entries(store: Store) -> dict[str, _Entry]:
    return _Index.model_validate_json(store.record(_INDEX) or b"{}").root


def position_of(snapshot: FeatureSnapshot, store: Store) -> int | None:
    """How far the checkpoint for this model goes, if there is one."""
    entry = _entries(store).get(_lineage(snapshot, store))
    return entry.position if entry else None


def _load(store: Store, name: str) -> _Checkpoint:
    if not (body := store.record(name)):
        return _Checkpoint(0, None, {})
    table = from_bytes(body)
    notes = {key.decode(): json.loads(value) for key, value in table.schema.metadata.items()}
    rows = {
        counter: table[counter][0].values.to_numpy().reshape(-1, notes.get("widths", {}).get(counter, _PLAIN_WIDTH))
        for counter in table.column_names
    }
    return _Checkpoint(notes["position"], notes.get("newest"), rows)


def owners(snapshot: FeatureSnapshot, store: Store) -> dict[str, Array]:
    """Per counter, int64 [n, 2]: each key in this model's checkpoint that is about a user, and that user."""
    saved = _load(store, _lineage(snapshot, store)).rows
    return {counter: rows[rows[:, _OWNER] != MISSING][:, [_KEY, _OWNER]] for counter, rows in saved.items()}


def _body(checkpoint: _Checkpoint, snapshot: FeatureSnapshot) -> bytes:
    """Without the rows of deleted users."""
    lists, aliases = {}, snapshot.aliases(snapshot.deleted_users())
    for counter, each in checkpoint.rows.items():
        users = each[:, _OWNER]
        values = each[np.where(each[:, _IS_ALIAS], np.isin(users, aliases), snapshot.deleted_at(users) == 0)].ravel()
        lists[counter] = pa.LargeListArray.from_arrays([0, len(values)], values)
    widths = {counter: each.shape[1] for counter, each in checkpoint.rows.items()}
    notes = {"position": checkpoint.position, "newest": checkpoint.newest, "widths": widths}
    return to_bytes(pa.table(lists, metadata={key: json.dumps(value) for key, value in notes.items()}))


def _touched(live: LiveFeatures, events: Events, operands: tuple[str, ...]) -> Array:
    """Rows without their totals, for the keys of one counter that these events have."""
    snapshot, user_id = live.snapshot, live.snapshot.spec.data.user_id
    keys = tuples([events.columns[operand] for operand in operands])
    rows = np.zeros((keys.size, _TOTALS.start), np.int64)
    rows[:, _KEY] = keys.ravel()
    rows[:, _OWNER] = events.columns[user_id][:, 0].repeat(keys.shape[1]) if user_id in operands else MISSING
    rows[:, _IS_ALIAS] = np.isin(rows[:, _OWNER], snapshot.aliases(snapshot.deleted_users()))
    return _distinct(rows[rows[:, _KEY] != MISSING])


def _distinct(rows: Array) -> Array:
    return np.asarray(rows[np.unique(rows[:, _KEY], return_index=True)[1]])


def save(live: LiveFeatures, store: Store, *, with_counts: bool = True) -> bool:
    """Without the counts, it only records when the model was trained. False if a user was deleted meanwhile."""
    snapshot, name = live.snapshot, _lineage(live.snapshot, store)
    position, earlier = max(live.position, live.counted_to) if with_counts else 0, _load(store, name)
    counters, no_rows = snapshot.encoder.tallied, np.empty((0, _TOTALS.start), np.int64)
    parts = {counter: [earlier.rows.get(counter, no_rows)[:, : _TOTALS.start]] for counter in counters}
    for events in live.news_between(store, earlier.position, position):
        for counter, operands in counters.items():
            parts[counter].append(_touched(live, events, operands))
    rows = {counter: _distinct(np.concatenate(each)) for counter, each in parts.items()}
    rows = {counter: np.c_[each, snapshot.totals(counter, each[:, _KEY])] for counter, each in rows.items()}
    body = _body(_Checkpoint(position, snapshot.newest if with_counts else None, rows), snapshot)
    with store.exclusive():
        entries = _entries(store)
        if name in entries and entries[name].position >= position:
            return True
        if with_counts and last_deletion(store) > live.rows_to:
            return False
        trained_at = entries.pop(name).trained_at if name in entries else snapshot.origin.trained_at
        entries[name] = _Entry(position=position, keys=sum(map(len, rows.values())), trained_at=trained_at)
        kept = dict(list(entries.items())[-_KEPT:])
        index = _Index(kept).model_dump_json().encode()
        store.keep({name: body, _INDEX: index} | dict.fromkeys(entries.keys() - kept.keys(), b""))
    return True


def forget_users(snapshot: FeatureSnapshot, store: Store) -> None:
    """Take the users that this snapshot knows as deleted out of every checkpoint."""
    for name in _entries(store):
        with store.exclusive():
            store.keep({name: _body(_load(store, name), snapshot)})


def restore(live: LiveFeatures, store: Store, *, with_counts: bool = True) -> LiveFeatures:
    """With the checkpoint's counters, if those go further than its own."""
    name = _lineage(live.snapshot, store)
    if (entry := _entries(store).get(name)) is None:
        return live
    snapshot = replace(live.snapshot, origin=live.snapshot.origin.model_copy(update={"trained_at": entry.trained_at}))
    if not with_counts or entry.position <= max(live.position, live.counted_to):
        return replace(live, snapshot=snapshot)
    position, newest, saved = _load(store, name)
    if newest is not None and (snapshot.newest is None or snapshot.newest < newest):
        snapshot = replace(snapshot, newest=newest)
    for counter, rows in saved.items():
        rows = rows[(snapshot.totals(counter, rows[:, _KEY]) != rows[:, _TOTALS]).any(axis=1)]
        snapshot = snapshot.with_totals(counter, rows[:, _KEY], rows[:, _TOTALS])
    live = replace(live, snapshot=snapshot, counted_to=position)
    items = np.r_[snapshot.items.index.keys, snapshot.changed_rows["item"].whole().index.keys]
    return replace(live, changed_items=(*live.changed_items, items[live.moved(items, None, own=True)]))


class Checkpointer:
    """Saves a checkpoint whenever a start would otherwise have much to read. Several may share a store."""

    def __init__(self, store: Store) -> None:
        self._store, self._position, self._work = store, 0, 0  # the checkpoint last seen, and the work done by then

    def save_if_due(self, live: LiveFeatures) -> None:
        """The interval grows with the checkpoint, so that writing it costs little per event."""
        if not live.snapshot.counts:
            return
        if (entry := _entries(self._store).get(_lineage(live.snapshot, self._store))) is None:
            save(live, self._store, with_counts=False)
            return
        if entry.position > live.counted_to and entry.position != self._position:
            self._position, self._work = entry.position, live.work
        self._work = min(self._work, live.work)  # a new version starts its count again
        if live.work - self._work >= max(LEAST_WORK, entry.keys // 4) and save(live, self._store):
            self._position, self._work = live.position, live.work
