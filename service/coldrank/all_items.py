"""The whole live catalog as candidates: the bundle's items and those written since, without the deleted ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import RequestError
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.features.values import Array, missing_column
from coldrank.filters import Condition, Filter
from coldrank.live.catalog import LiveCatalog, Standing

CHUNK = 32_768  # items that are filtered or scored at a time


@dataclass(frozen=True)
class Selection:
    """The items that pass a filter. An item's *place* is its row in the bundle; the added items come after those."""

    places: Array  # ascending
    stored: Array  # the keys of the bundle's items
    added: Array  # the keys of the others
    slots: Array | None  # by place, as in `Standing`

    def chunks(self) -> Iterator[Array]:
        return (self.places[start : start + CHUNK] for start in range(0, len(self.places), CHUNK))

    def items(self, places: Array) -> tuple[Array, Array]:
        """Their keys, and their rows in the bundle or -1."""
        if not (is_added := places >= len(self.stored)).any():
            return self.stored.take(places), places.astype(np.int32)
        keys = np.empty(len(places), np.int64)
        keys[~is_added], keys[is_added] = (
            self.stored[places[~is_added]],
            self.added[places[is_added] - len(self.stored)],
        )
        return keys, np.where(is_added, -1, places).astype(np.int32)

    def standing(self, places: Array, keys: Array, rows: Array, live: LiveCatalog | None) -> Standing:
        """What `LiveCatalog.standing` would say, without looking any key up."""
        nowhere = np.zeros(len(places), bool)
        fresh = nowhere if live is None else live.features.moved(keys, rows, own=False)
        return Standing(nowhere, fresh, None if self.slots is None else self.slots.take(places))


class AllItems:
    """For one bundle. Any number of threads may share it.

    Live changes come in layers that never change, and the large ones last long. So the keys of a layer are looked up
    in the bundle once, and a request only spreads each layer's values over an array with a place for every item.
    """

    def __init__(self, items: Table) -> None:
        self._index = items.index
        self._rows: WeakKeyDictionary[KeyIndex, Array] = WeakKeyDictionary()  # by layer
        self._last_added = Layers(), Table.empty().index

    def most(self, source: FeatureSnapshot) -> int:
        """No fewer than there are items, and quick to work out."""
        return len(self._index) + sum(map(len, source.changed_rows["item"].tables))

    def select(self, source: FeatureSnapshot, live: LiveCatalog | None, filter: Filter) -> Selection:
        added = self._added(source.changed_rows["item"])
        passes = np.ones(len(self._index) + len(added), bool)
        for table in source.deletions["item"].tables:
            self._spread(~table.columns["gone"][:, 0], table.index, added, passes)
        for name, condition in filter.conditions.items():
            passes &= self._matches(source, name, condition, added)
        excluded = self._places(filter.excluded, self._index.find(filter.excluded), added)
        passes[excluded[excluded >= 0]] = False
        if source.shard.count > 1:
            stored, own = len(self._index), source.shard.rows(len(self._index))
            passes[: own.start] = passes[own.stop : stored] = False
            passes[stored:] &= source.shard.holds(added.keys, np.full(len(added), -1), stored)
        slots = None
        for table in live.slots.tables if live else ():
            slots = np.full(len(passes), -1, np.int32) if slots is None else slots
            self._spread(table.columns["slot"][:, 0], table.index, added, slots)
        return Selection(passes.nonzero()[0], self._index.keys, added.keys, slots)

    def _matches(self, source: FeatureSnapshot, name: str, condition: Condition, added: KeyIndex) -> Array:
        """bool, by place. Another shard's rows are not read."""
        attributes, columns = source.attributes, source.spec.columns("item")
        own = slice((rows := source.shard.rows(len(self._index))).start, rows.stop)
        if name == source.spec.data.item_id:
            found = np.concatenate([np.zeros(len(self._index), bool), _in_chunks(condition, added.keys[:, None])])
            found[own] = _in_chunks(condition, self._index.keys[own, None])
            return found
        table, layers = (
            (source.items, source.changed_rows["item"]) if name in columns else (attributes.table, attributes.changed)
        )
        blank = missing_column((attributes.kinds | columns)[name], 1)
        found = np.full(len(self._index) + len(added), condition.matches(blank)[0])
        if name in table.columns:
            found[: len(table)][own] = _in_chunks(condition, table.columns[name][own])
        for layer in layers.tables:
            self._spread(_in_chunks(condition, layer.columns[name]), layer.index, added, found)
        return found

    def _rows_of(self, layer: KeyIndex) -> Array:
        if (rows := self._rows.get(layer)) is None:
            rows = self._rows[layer] = self._index.find(layer.keys)
        return rows

    def _added(self, written: Layers) -> KeyIndex:
        """The items that the bundle lacks, by ascending key, so that every worker breaks ties alike."""
        last, added = self._last_added
        if last is not written:
            keys = [table.index.keys[self._rows_of(table.index) < 0] for table in written.tables]
            added = KeyIndex(np.unique(np.concatenate([np.empty(0, np.int64), *keys])))
            self._last_added = written, added
        return added

    def _places(self, keys: Array, rows: Array, added: KeyIndex) -> Array:
        """-1 for a key that is no item's."""
        if not len(added):
            return rows
        places, lacking = rows.copy(), rows < 0
        found = added.find(keys[lacking])
        places[lacking] = np.where(found < 0, -1, found + len(self._index))
        return places

    def _spread(self, values: Array, layer: KeyIndex, added: KeyIndex, by_place: Array) -> None:
        places = self._places(layer.keys, self._rows_of(layer), added)
        known = slice(None) if places.min(initial=0) >= 0 else places >= 0
        by_place[places[known]] = values[known]


def check_top_k(top_k: int, candidates: int, limit: int) -> None:
    if min(top_k, candidates) > limit:
        raise RequestError("top_k", f"{top_k:,} is past the limit of {limit:,}")


def _in_chunks(condition: Condition, column: Array) -> Array:
    found = np.empty(len(column), bool)
    for start in range(0, len(column), CHUNK):
        found[start : start + CHUNK] = condition.matches(column[start : start + CHUNK])
    return found
