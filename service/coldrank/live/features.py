"""A model's tables and counters, with the writes since it was made laid over them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import orjson

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.counts import Counts
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.respell import Respeller
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array, BadValue, Columns, choose, is_missing, missing_column, take
from coldrank.live.events import Events
from coldrank.live.rows import Row, id_column_of
from coldrank.live.store import Rows, Store
from coldrank.request import read_column
from coldrank.spec import Column, Side

_GONE = "\0gone"  # a column of the layers
_CHUNK = 20_000  # events counted at a time


@dataclass(frozen=True)
class LiveFeatures:
    """One moment of the live state, for one model. It never changes, so a request never sees half of a write.

    It answers `stored` and `counted` as `FeatureSnapshot` does.
    """

    snapshot: FeatureSnapshot
    digits: dict[str, int]
    respell: Respeller
    position: int  # the last write that it includes
    rows: dict[Entity, Layers]  # whole rows, with what the bundle had for the columns that were never written
    totals: dict[str, Layers]  # by counter: clicks and views, the bundle's included
    changed_items: tuple[Array, ...] = ()  # keys whose row or own counters the last catch-up changed

    @classmethod
    def of(cls, snapshot: FeatureSnapshot, digits: dict[str, int], store: Store) -> "LiveFeatures":
        """With no write laid over it yet."""
        rows, totals = dict.fromkeys(ENTITIES, Layers()), dict.fromkeys(snapshot.counts, Layers())
        users, items = (_with_every_column(snapshot, entity) for entity in ENTITIES)
        snapshot = replace(snapshot, users=users, items=items)
        respell = Respeller(snapshot.spec.data, snapshot.encoder.bags.values())
        return cls(snapshot, digits, respell, snapshot.origin.position_in(store.id), rows, totals)

    def stored(self, entity: Entity, keys: Array, rows: Array, names: list[str] | None = None) -> Columns:
        return self.rows[entity].over(keys, self.snapshot.stored(entity, keys, rows, names))

    def counted(self, side: Side, columns: Columns) -> Columns:
        return {
            name: self._counts(name, tuples([columns[operand] for operand in operands]))
            for name, operands in self.snapshot.encoder.counters[side].items()
        }

    def _counts(self, name: str, keys: Array) -> Array:
        flat = keys.reshape(-1, 1)
        totals = self.totals[name].over(flat[:, 0], {"": self.snapshot.counts[name].read(flat)})[""]
        return totals if keys.shape[1] == 1 else np.asarray(totals.reshape(*keys.shape, 2).sum(axis=1))

    def deleted(self, keys: Array) -> Array:
        """bool [n], for items."""
        return self.rows["item"].over(keys, {_GONE: np.zeros((len(keys), 1), bool)})[_GONE][:, 0]

    def completed(self, columns: Columns, count: int, *, fill_gaps: bool = False) -> Columns:
        """Exactly the spec's raw columns and histories for some events, looked up wherever they lack one.

        A column that another model stored as another kind counts as lacking, and so with `fill_gaps` does a gap.
        """
        spec = self.snapshot.spec
        inputs = spec.inputs("user", "context", "item")
        own = {
            name: column
            for name, column in columns.items()
            if name in inputs and (column.dtype.kind == "f") == (inputs[name].kind == "number")
        }
        whole = {name: own[name] if name in own else missing_column(column, count) for name, column in inputs.items()}
        for entity in ENTITIES:
            table, id_column = self.snapshot.table(entity), id_column_of(spec, entity)
            if id_column and (names := [name for name in table.columns if fill_gaps or name not in own]):
                keys = whole[id_column][:, 0]
                for name, stored in self.stored(entity, keys, table.index.find(keys), names).items():
                    whole[name] = choose(is_missing(whole[name]), stored, whole[name])
        return whole

    def caught_up(self, store: Store) -> "LiveFeatures":
        head, rows = store.changed(self.position)
        if head <= self.position:
            return self
        overlay, waiting, count = replace(self, changed_items=()).with_rows(rows), [], 0
        for batch in store.batches(self.position) if self.totals else ():
            if batch.end > head:
                break
            waiting.append(Events.after(self.position, batch))
            count += batch.size
            if count >= _CHUNK:
                overlay, waiting, count = overlay.with_events(waiting), [], 0
        return replace(overlay.with_events(waiting), position=head)

    def with_rows(self, rows: Rows) -> "LiveFeatures":
        changed = {
            entity: self.rows[entity].plus(self._table(entity, bodies)) for entity, bodies in rows.items() if bodies
        }
        keys = np.fromiter(rows.get("item", ()), np.int64)
        return replace(self, rows=self.rows | changed, changed_items=(*self.changed_items, keys))

    def _table(self, entity: Entity, bodies: Mapping[int, bytes]) -> Table:
        rows: list[Row] = list(map(orjson.loads, bodies.values()))
        keys, base = np.fromiter(bodies, np.int64, len(bodies)), self.snapshot.table(entity)
        under = np.where(["hides" in row for row in rows], -1, base.index.find(keys))
        values, inputs = [row["values"] for row in rows], self.snapshot.spec.inputs(entity)
        columns = {name: base.read(name, under) for name in base.columns}
        for name in columns.keys() & set().union(*values):
            written = self._column(name, self.respell(name, [each.get(name) for each in values]), inputs[name])
            columns[name] = choose(np.array([name in each for each in values]), written, columns[name])
        return Table(KeyIndex(keys), columns | {_GONE: np.array([["gone" in row] for row in rows])})

    def _column(self, name: str, raw: list[Any], column: Column) -> Array:
        """A value that suited the model of its day and does not suit this one is missing."""

        def suits(value: Any) -> bool:
            try:
                read_column([value], column, 0)
            except BadValue:
                return False
            return True

        try:
            return read_column(raw, column, self.digits.get(name, 0))
        except BadValue:
            return read_column([value if suits(value) else None for value in raw], column, self.digits.get(name, 0))

    def news(self, parts: Iterable[Events]) -> Events:
        """Stored events in this model's columns, without those that its training log held too."""
        events = Events.stack([part.with_columns(self.completed(part.columns, len(part))) for part in parts])
        covered = self.snapshot.origin.covers(events.facts["time"], events.facts["arrived"])
        return events.take(~covered) if covered.any() else events

    def with_events(self, parts: list[Events]) -> "LiveFeatures":
        if not parts:
            return self
        events, totals = self.news(parts), {}
        for counters in self.snapshot.encoder.counters.values():
            for name, operands in counters.items():
                keys = tuples([events.columns[operand] for operand in operands])
                distinct, owners = np.unique(keys[keys != MISSING], return_inverse=True)
                facts = events.facts[(keys != MISSING).nonzero()[0]]
                added = np.stack([np.bincount(owners, facts[fact], len(distinct)) for fact in ("click", "view")], 1)
                now = self._counts(name, distinct[:, None]) + added.astype(np.int64)
                totals[name] = self.totals[name].plus(Table(KeyIndex(distinct), {"": now}))
        item_id, changed = self.snapshot.spec.data.item_id, self.changed_items
        if item_id and any(item_id in operands for operands in self.snapshot.encoder.counters["item"].values()):
            changed = (*changed, np.unique(events.columns[item_id]))
        return replace(self, totals=self.totals | totals, changed_items=changed)

    def baked(self, store: Store, position: int) -> "LiveFeatures":
        """The same values with no layers: its snapshot is that of a bundle that includes the store up to `position`."""
        tables, counts = [], dict(self.snapshot.counts)
        for entity in ENTITIES:
            table = self.snapshot.table(entity)
            if self.rows[entity].tables:
                table = Table(table.index, table.columns | {_GONE: np.zeros((len(table), 1), bool)})
                table = self.rows[entity].onto(table)
                kept = ~table.columns.pop(_GONE)[:, 0]
                table = Table(KeyIndex(table.index.keys[kept]), take(table.columns, kept))
            tables.append(table)
        for name, layers in self.totals.items():
            table = layers.onto(Table(counts[name].index, {"": counts[name].totals[:-1]}))
            counts[name] = Counts(table.index, np.concatenate([table.columns[""], np.zeros((1, 2), np.int64)]))
        origin = self.snapshot.origin.model_copy(update={"store": store.id, "position": position})
        snapshot = replace(self.snapshot, users=tables[0], items=tables[1], counts=counts, origin=origin)
        return LiveFeatures.of(snapshot, self.digits, store)


def _with_every_column(snapshot: FeatureSnapshot, entity: Entity) -> Table:
    table, inputs, id_column = snapshot.table(entity), snapshot.spec.inputs(entity), id_column_of(snapshot.spec, entity)
    lacking = [name for name in inputs if id_column and name != id_column and name not in table.columns]
    return Table(table.index, table.columns | {name: missing_column(inputs[name], len(table)) for name in lacking})
