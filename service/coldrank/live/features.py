"""A model's feature store, following the writes to the live state."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.hashing import tuples
from coldrank.features.store import id_column_of
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns, missing_column
from coldrank.live.conversion import Converter
from coldrank.live.event_log import events_between
from coldrank.live.store import Rows, Store

_CHUNK = 20_000  # events counted at a time
_COST_OF_A_WRITE = 200  # reading one more write takes as long as counting this many events


@dataclass(frozen=True)
class LiveFeatures:
    """One moment of the live state, for one model. It never changes."""

    snapshot: FeatureSnapshot
    converter: Converter
    position: int  # the last write that it includes
    counted_to: int = 0  # its counters include the events up to here, if that is further
    work: int = 0  # that it has taken to get here, in events
    changed_items: tuple[Array, ...] = ()  # keys whose row or own counters changed, since someone last cleared this

    @classmethod
    def of(cls, snapshot: FeatureSnapshot, digits: dict[str, int], store: Store) -> "LiveFeatures":
        """As far as the snapshot itself goes."""
        users, items = (_with_every_column(snapshot, entity) for entity in ENTITIES)
        snapshot = replace(snapshot, users=users, items=items)
        return cls(snapshot, Converter(snapshot, digits), snapshot.origin.position_in(store.id))

    def caught_up(self, store: Store) -> "LiveFeatures":
        head, rows = store.changed(self.position)
        if head <= self.position:
            return self
        live, waiting, count = self.with_rows(rows), [], 0
        for events in events_between(store, max(self.position, self.counted_to), head) if self.snapshot.counts else ():
            waiting.append(events)
            count += len(events) + _COST_OF_A_WRITE
            if count >= _CHUNK:
                live, waiting, count = live._with_writes(waiting), [], 0
        return replace(live._with_writes(waiting), position=head)

    def _with_writes(self, parts: list[Events]) -> "LiveFeatures":
        if not parts:
            return self
        work = sum(len(part) + _COST_OF_A_WRITE for part in parts)
        return replace(self.with_events(self.news(parts))[1], work=self.work + work)

    def with_rows(self, rows: Rows) -> "LiveFeatures":
        snapshot = self.snapshot
        for entity, bodies in rows.items():
            if bodies:
                snapshot = snapshot.with_rows(entity, *self.converter.rows(snapshot.table(entity), bodies))
        keys = np.fromiter(rows.get("item", ()), np.int64)
        return replace(self, snapshot=snapshot, changed_items=(*self.changed_items, keys))

    def read(self, events: Events) -> Events:
        """Stored events with this model's columns. One that they lack is looked up as it is now."""
        columns = self.converter.columns(events)
        return events.with_columns(
            self.snapshot.joined(columns, len(events)) if self.converter.lacks(columns) else columns
        )

    def news(self, parts: Iterable[Events]) -> Events:
        """Stored events with this model's columns, without those that its training log held too."""
        events = Events.stack([self.read(part).without_values() for part in parts])
        covered = self.snapshot.origin.covers(events["time"], events["arrived"])
        return events.take(~covered) if covered.any() else events

    def with_events(self, news: Events) -> tuple[Columns, "LiveFeatures"]:
        """The counters that each event saw, and the features after them all. Histories come with the users' rows."""
        seen, snapshot = self.snapshot.replay_counters(news.columns, news["time"], news["label"], news.views)
        item_id, changed = snapshot.spec.data.item_id, self.changed_items
        if item_id and any(item_id in operands for operands in snapshot.encoder.counters["item"].values()):
            changed = (*changed, np.unique(news.columns[item_id]))
        return seen, replace(self, snapshot=snapshot, changed_items=changed)

    def moved(self, keys: Array, rows: Array | None, *, own: bool) -> Array:
        """bool [n]: the items with a counter that differs from the snapshot's table.

        A counter is an item's `own` if the item's id is among its columns. Others, such as a brand's, are shared.
        """
        snapshot, moved = self.snapshot, np.zeros(len(keys), bool)
        for name, operands in snapshot.encoder.counters["item"].items():
            if name in snapshot.changed_counts and (snapshot.spec.data.item_id in operands) == own:
                columns = snapshot.stored("item", keys, rows, list(operands))
                moved |= snapshot.changed_counts[name].holds(tuples([columns[each] for each in operands])).any(axis=1)
        return moved

    def merged(self, store: Store, position: int) -> "LiveFeatures":
        """The same values in a snapshot for a bundle, which says that it includes the store up to `position`."""
        origin = self.snapshot.origin.model_copy(update={"store": store.id, "position": position})
        return LiveFeatures.of(replace(self.snapshot.merged(), origin=origin), self.converter.digits, store)


def _with_every_column(snapshot: FeatureSnapshot, entity: Entity) -> Table:
    table, inputs, id_column = snapshot.table(entity), snapshot.spec.inputs(entity), id_column_of(snapshot.spec, entity)
    lacking = [name for name in inputs if id_column and name != id_column and name not in table.columns]
    return Table(table.index, table.columns | {name: missing_column(inputs[name], len(table)) for name in lacking})
