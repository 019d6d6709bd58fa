"""The catalog as it is now: the live features, and the engine's tensors for each item that has changed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from coldrank.features.encoder import Tensors
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.features.values import Array
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Store

_CHUNK = 4096  # items recomputed at a time
_LEAST_ROOM = 1024  # items


class Standing(NamedTuple):
    """Where each candidate's tensors are."""

    unknown: Array  # bool: the catalog lacks it
    fresh: Array  # bool: it has no tensors that hold, and is encoded for this request
    slots: Array | None = None  # int32: its row in `LiveCatalog.tensors`, or -1 if the bundle's catalog has it


@dataclass(frozen=True)
class LiveCatalog:
    """An item is recomputed when it is written, and when an event moves a counter of its own.

    New tensors go to rows past `used`, which no earlier version reads, so versions share the arrays and none changes.
    Once the arrays are full, the rows that are still in use move to new ones of twice their size.
    """

    features: LiveFeatures
    prepare: Callable[[Tensors], Tensors]  # the engine's `prepare_items`
    tensors: Tensors = field(default_factory=dict)
    used: int = 0
    slots: Layers = field(default_factory=Layers)  # by key: "slot", the row in `tensors`, and "deleted"

    def caught_up(self, store: Store) -> "LiveCatalog":
        features = self.features.caught_up(store)
        if not features.changed_items:
            return self if features is self.features else replace(self, features=features)
        catalog, snapshot = replace(self, features=replace(features, changed_items=())), features.snapshot
        keys = np.unique(np.concatenate(features.changed_items))
        rows = snapshot.items.index.find(keys)
        exists = (rows >= 0) | snapshot.changed_rows["item"].holds(keys)  # an event may name any id
        return catalog._recomputed(keys[exists], rows[exists]) if exists.any() else catalog

    def _prepared(self, keys: Array, rows: Array) -> Tensors:
        snapshot = self.features.snapshot
        columns = snapshot.stored("item", keys, rows)
        return self.prepare(
            snapshot.encoder.encode_entity("item", columns | snapshot.counted("item", columns), len(keys))
        )

    def _recomputed(self, keys: Array, rows: Array) -> "LiveCatalog":
        catalog = self
        for start in range(0, len(keys), _CHUNK):
            prepared = self._prepared(keys[start : start + _CHUNK], rows[start : start + _CHUNK])
            if start == 0:
                catalog = self._with_room(len(keys), prepared)
            for name, values in prepared.items():
                catalog.tensors[name][catalog.used + start :][: len(values)] = values
        slots = np.arange(catalog.used, catalog.used + len(keys), dtype=np.int32)
        deleted = self.features.snapshot.is_deleted("item", keys)
        table = Table(KeyIndex(keys), {"slot": slots[:, None], "deleted": deleted[:, None]})
        return replace(catalog, used=catalog.used + len(keys), slots=catalog.slots.plus(table))

    def _with_room(self, count: int, like: Tensors) -> "LiveCatalog":
        if self.tensors and self.used + count <= len(next(iter(self.tensors.values()))):
            return self
        kept = self.slots.whole()
        size = max(2 * (len(kept) + count), _LEAST_ROOM)
        tensors = {name: np.empty((size, *values.shape[1:]), values.dtype) for name, values in like.items()}
        for name, old in self.tensors.items():
            old.take(kept.columns["slot"][:, 0], axis=0, out=tensors[name][: len(kept)], mode="clip")
        moved = Table(kept.index, kept.columns | {"slot": np.arange(len(kept), dtype=np.int32)[:, None]})
        return replace(self, tensors=tensors, used=len(kept), slots=Layers().plus(moved))

    def standing(self, keys: Array, rows: Array) -> Standing:
        unknown, slots = rows < 0, None
        fresh = unknown.copy()
        for table in self.slots.tables:
            found = table.index.find(keys)
            if (held := found >= 0).any():
                slots = np.where(held, table.columns["slot"].take(found), np.int32(-1) if slots is None else slots)
                unknown = np.where(held, table.columns["deleted"].take(found), unknown)
                fresh &= ~held
        # A counter that many items share, such as their brand's, moves too often for all of them to be recomputed.
        return Standing(unknown, fresh | self.features.moved(keys, rows, own=False), slots)
