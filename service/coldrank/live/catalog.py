"""The catalog as it is now: the live features, and the engine's tensors for each item that has changed."""

import math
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
_UNCHANGED, _DELETED = -1, -2  # in place of a slot
_CACHE_LINE = 64  # bytes


class Standing(NamedTuple):
    """Where each candidate's tensors are."""

    unknown: Array  # bool: the catalog lacks it
    fresh: Array  # bool: it has no tensors that hold, and is encoded for this request
    slots: Array | None = None  # int32: its row in `LiveCatalog.tensors`, or negative if it has none there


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
    slots: Layers = field(default_factory=Layers)  # by key: "slot", the row in `tensors`

    def caught_up(self, store: Store) -> "LiveCatalog":
        return self.with_features(self.features.caught_up(store))

    def with_features(self, features: LiveFeatures) -> "LiveCatalog":
        """Its `changed_items` are recomputed."""
        if not features.changed_items:
            return self if features is self.features else replace(self, features=features)
        catalog, snapshot = replace(self, features=replace(features, changed_items=())), features.snapshot
        keys = np.unique(np.concatenate(features.changed_items))
        rows = snapshot.items.index.find(keys)
        exists = (rows >= 0) | snapshot.changed_rows["item"].holds(keys)  # an event may name any id
        exists &= snapshot.shard.holds(keys, rows, len(snapshot.items))
        return catalog._recomputed(keys[exists], rows[exists]) if exists.any() else catalog

    def handed_over(self, prepare: Callable[[Tensors], Tensors]) -> "LiveCatalog":
        """For another version with the same item stage. It gets arrays of its own, since both may go on adding."""
        return replace(self._moved(0, self.tensors) if self.tensors else self, prepare=prepare)

    def _prepared(self, keys: Array, rows: Array) -> Tensors:
        snapshot = self.features.snapshot
        columns = snapshot.stored("item", keys, rows)
        return self.prepare(
            snapshot.encoder.encode_entity("item", columns | snapshot.derived("item", columns), len(keys))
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
        slots[self.features.snapshot.is_deleted("item", keys)] = _DELETED
        table = Table(KeyIndex(keys), {"slot": slots[:, None]})
        return replace(catalog, used=catalog.used + len(keys), slots=catalog.slots.plus(table))

    def _with_room(self, count: int, like: Tensors) -> "LiveCatalog":
        if self.tensors and self.used + count <= len(next(iter(self.tensors.values()))):
            return self
        return self._moved(count, like)

    def _moved(self, count: int, like: Tensors) -> "LiveCatalog":
        kept = self.slots.whole()
        size = max(2 * (len(kept) + count), _LEAST_ROOM)
        tensors = {name: _aligned(size, values) for name, values in like.items()}
        for name, old in self.tensors.items():
            old.take(kept.columns["slot"][:, 0], axis=0, out=tensors[name][: len(kept)], mode="clip")
        slots = np.arange(len(kept), dtype=np.int32)[:, None]
        moved = Table(kept.index, {"slot": np.where(kept.columns.get("slot", slots) == _DELETED, _DELETED, slots)})
        return replace(self, tensors=tensors, used=len(kept), slots=Layers().plus(moved))

    def standing(self, keys: Array, rows: Array) -> Standing:
        unknown = lacking = rows < 0
        slots = None
        for table in self.slots.tables:
            found = table.index.find(keys)
            held = (found >= 0).nonzero()[0]
            slots = np.full(len(keys), _UNCHANGED, np.int32) if slots is None else slots
            slots[held] = table.columns["slot"].take(found.take(held))
        if slots is not None:
            lacking = lacking & (slots == _UNCHANGED)
            unknown = lacking | (slots == _DELETED)
        # A counter that many items share, such as their brand's, moves too often for all of them to be recomputed.
        return Standing(unknown, lacking | self.features.moved(keys, rows, own=False), slots)


def _aligned(count: int, like: Array) -> Array:
    """Empty rows that start on a cache line, as the bundle's do, so that reading one touches no line too many."""
    size = count * math.prod(like.shape[1:]) * like.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(like.dtype).reshape(count, *like.shape[1:])
