"""Checkpoints of the counters, kept in the live state, so that a start does not have to read every event.

Rows and histories need none, since the store keeps just the latest of each. Counters start from a training log's
totals, so a checkpoint serves the models that share those: a run's bundle, and every version learned from it.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from pydantic import RootModel
from xxhash import xxh3_64_hexdigest

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.live.event_log import from_bytes, to_bytes
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Store
from coldrank.spec import Strict

LEAST_WORK = 50_000  # between two checkpoints, in events
_KEPT = 8  # lineages
_INDEX = "checkpoints"


class _Entry(Strict):
    position: int
    trained_at: float | None  # as it was first seen, since a bundle of format 1 may go by a file's time


_Index = RootModel[dict[str, _Entry]]


def _lineage(snapshot: FeatureSnapshot, store: Store) -> str:
    origin = snapshot.origin
    elsewhere = (origin.store, origin.position) if origin.store not in (None, store.id) else None
    facts = origin.last_time, snapshot.encoder.statistics.prior, snapshot.encoder.counters, elsewhere
    return f"counters {xxh3_64_hexdigest(repr(facts).encode())}"


def _entries(store: Store) -> dict[str, _Entry]:
    return _Index.model_validate_json(store.record(_INDEX) or b"{}").root


def position_of(snapshot: FeatureSnapshot, store: Store) -> int | None:
    """How far the checkpoint for this model goes, if there is one."""
    entry = _entries(store).get(_lineage(snapshot, store))
    return entry.position if entry else None


def save(live: LiveFeatures, store: Store, *, with_counts: bool = True) -> None:
    """Without the counts, it only records when the model was trained."""
    name, position = _lineage(live.snapshot, store), max(live.position, live.counted_to) if with_counts else 0
    arrays = {
        counter: np.c_[counts.index.keys, counts.totals[:-1]].ravel()
        for counter, counts in (live.snapshot.merged_counts() if with_counts else {}).items()
    }
    lists = {counter: pa.LargeListArray.from_arrays([0, len(values)], values) for counter, values in arrays.items()}
    body = to_bytes(pa.table(lists, metadata={"position": str(position)}))
    with store.exclusive():
        entries = _entries(store)
        if name in entries and entries[name].position >= position:
            return
        entry = entries.pop(name, _Entry(position=0, trained_at=live.snapshot.origin.trained_at))
        entries[name] = entry.model_copy(update={"position": position})
        kept = dict(list(entries.items())[-_KEPT:])
        index = _Index(kept).model_dump_json().encode()
        store.keep({name: body, _INDEX: index} | dict.fromkeys(entries.keys() - kept.keys(), b""))


def restore(live: LiveFeatures, store: Store, *, with_counts: bool = True) -> LiveFeatures:
    """With the checkpoint's counters, if those go further than its own."""
    name = _lineage(live.snapshot, store)
    if (entry := _entries(store).get(name)) is None:
        return live
    snapshot = replace(live.snapshot, origin=live.snapshot.origin.model_copy(update={"trained_at": entry.trained_at}))
    if not with_counts or entry.position <= live.position or not (body := store.record(name)):
        return replace(live, snapshot=snapshot)
    table = from_bytes(body)
    for counter in snapshot.counts:
        rows = table[counter][0].values.to_numpy().reshape(-1, 3)  # key, clicks, views
        rows = rows[(snapshot.totals(counter, rows[:, 0]) != rows[:, 1:]).any(axis=1)]
        snapshot = snapshot.with_totals(counter, rows[:, 0], rows[:, 1:])
    live, items = replace(live, snapshot=snapshot, counted_to=int(table.schema.metadata[b"position"])), snapshot.items
    return replace(live, changed_items=(items.index.keys[live.moved(items.index.keys, None, own=True)],))


class Checkpointer:
    """Saves a checkpoint whenever a start would otherwise have much to read. Several may share a store."""

    def __init__(self, store: Store) -> None:
        self._store, self._position, self._work = store, 0, 0  # the checkpoint last seen, and the work done by then

    def save_if_due(self, live: LiveFeatures) -> None:
        """The interval grows with the counters, so that writing them costs little per event."""
        if not live.snapshot.counts:
            return
        position = position_of(live.snapshot, self._store)
        if position is None:
            save(live, self._store, with_counts=False)
        elif position > live.counted_to and position != self._position:
            self._position, self._work = position, live.work
        self._work = min(self._work, live.work)  # a new version starts its count again
        keys = sum(len(counts.index) for counts in live.snapshot.counts.values())
        if live.work - self._work >= max(LEAST_WORK, keys // 4):
            save(live, self._store)
            self._position, self._work = live.position, live.work
