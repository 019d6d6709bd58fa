"""A model's feature store, following the writes to the live state."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.events.requests import request_keys
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.hashing import tuples
from coldrank.features.store import id_column_of
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array, Columns, choose, missing_column
from coldrank.live.attributes import with_earlier_writes, written_attributes
from coldrank.live.conversion import Converter
from coldrank.live.event_log import arrival_at, check_label, counted_times, events_between, newest_time
from coldrank.live.rows import migrated_at
from coldrank.live.store import Rows, Store

_CHUNK = 20_000  # events counted at a time
_ROWS_CHUNK = 10_000  # rows parsed at a time. As Python objects, vectors take eight times their size
_COST_OF_A_WRITE = 200  # reading one more write takes as long as counting this many events


@dataclass(frozen=True)
class LiveFeatures:
    """One moment of the live state, for one model. It never changes."""

    snapshot: FeatureSnapshot
    converter: Converter
    position: int  # the last write that it includes
    rows_to: int = 0  # the head when it last read the rows, which may be further
    counted_to: int = 0  # its counters include the events up to here, if that is further
    work: int = 0  # that it has taken to get here, in events
    changed_items: tuple[Array, ...] = ()  # keys whose row or own counters changed, since someone last cleared this
    # The time of the newest event that is known. While impressions are held, it is ahead of the snapshot's `newest`.
    clock: int | None = None

    @classmethod
    def of(cls, snapshot: FeatureSnapshot, digits: dict[str, int], store: Store) -> "LiveFeatures":
        """As far as the snapshot itself goes."""
        users, items = (_with_every_column(snapshot, entity) for entity in ENTITIES)
        snapshot = with_earlier_writes(replace(snapshot, users=users, items=items), store)
        check_label(store, snapshot.spec)
        converter = Converter(snapshot, digits, migrated_at(store))
        live = cls(snapshot, converter, snapshot.origin.position_in(store.id))._with_clock(store)
        return live.with_rows(*store.changed(0)) if live.position and not snapshot.origin.keeps_deletions else live

    def caught_up(self, store: Store) -> "LiveFeatures":
        head, rows = store.changed(self.position)
        if head <= self.position:
            return self
        live = self.with_rows(head, rows)
        for news in live.news_between(store, max(self.position, self.counted_to), head):
            writes = len(np.unique(news["arrived"]))
            live = replace(
                live.with_events(news, with_seen=False)[1], work=live.work + len(news) + writes * _COST_OF_A_WRITE
            )
        return replace(live, position=head)._with_clock(store)

    def _with_clock(self, store: Store) -> "LiveFeatures":
        """A model that counts nothing reads no events, so this is all that moves its `newest`."""
        snapshot, clock = self.snapshot, newest_time(store, self.snapshot.newest)
        return replace(self, snapshot=snapshot if snapshot.counts else replace(snapshot, newest=clock), clock=clock)

    def news_between(self, store: Store, after: int, until: int) -> Iterator[Events]:
        """As `news`, in chunks, and nothing for a model that has no counters."""
        waiting: list[Events] = []
        for events in events_between(store, after, until) if self.snapshot.counts else ():
            waiting.append(events)
            if sum(map(len, waiting)) >= _CHUNK or len(waiting) >= _CHUNK // _COST_OF_A_WRITE:
                yield self.news(waiting)
                waiting = []
        if waiting:
            yield self.news(waiting)

    def with_rows(self, head: int, rows: Rows) -> "LiveFeatures":
        snapshot = self.snapshot
        for entity, bodies in rows.items():
            waiting = iter(bodies.items())
            while some := dict(islice(waiting, _ROWS_CHUNK)):
                if entity == "item":
                    snapshot = replace(snapshot, attributes=written_attributes(snapshot, some))
                changed, deletions = self.converter.rows(snapshot.table(entity), some)
                snapshot = snapshot.with_rows(entity, changed).with_deletions(entity, deletions)
        keys = np.fromiter(rows.get("item", ()), np.int64)
        return replace(self, snapshot=snapshot, rows_to=head, changed_items=(*self.changed_items, keys))

    def erased(self, events: Events) -> Array:
        """bool [n]: the stored events whose user has been deleted since."""
        user_id = self.snapshot.spec.data.user_id
        if not self.snapshot.deletions["user"].tables or user_id not in (columns := self.converter.columns(events)):
            return np.zeros(len(events), bool)
        return np.asarray(self.snapshot.deleted_at(columns[user_id][:, 0]) >= events["position"])

    def read(self, events: Events) -> Events:
        """Stored events with this model's columns. One that they lack is looked up as it is now.

        Those of a deleted user lose the user, the context, the request and the raw values. They keep the item, for its
        counters.
        """
        columns = self.converter.columns(events)
        if self.converter.lacks(columns):
            columns = self.snapshot.joined(columns, len(events))
        if (erased := self.erased(events)).any():
            for name, column in self.snapshot.spec.inputs("user", "context").items():
                columns[name] = choose(erased, missing_column(column, len(events)), columns[name])
            events = events.without_values(erased)
        if (requests := events.requests) is not None or self.snapshot.spec.data.request_id:
            alone = request_keys(np.full(len(events), MISSING), None, events["position"])
            events = events.with_facts(request=alone if requests is None else np.where(erased, alone, requests))
        return events.with_columns(columns)

    def news(self, parts: Iterable[Events]) -> Events:
        """The stored events that count for this model, with its columns: none that is held, or in its training log."""
        events = Events.stack([self.read(part).without_values() for part in parts])
        skipped = events["held"] | self.snapshot.origin.covers(events["time"], events["arrived"])
        events = events.take(~skipped) if skipped.any() else events
        return events.with_facts(time=counted_times(events)).with_columns(self.snapshot.with_aliases(events.columns))

    def with_events(self, news: Events, *, with_seen: bool = True) -> tuple[Columns, "LiveFeatures"]:
        """The plain counters that each event saw, and the features after them all. Histories are in the users' rows."""
        clicks, views, rate = news["label"], news.views, self.snapshot.spec.data.negative_rate
        if rate < 1:  # the model knows counters that saw only this share of the views without a click
            sampled = news.draws(seed=1) < rate
            views = np.where(views, clicks | sampled, clicks & ~sampled)  # a late click brings the view left out
        seen, snapshot = self.snapshot.replay_counters(
            news.columns, news["time"], clicks, views, news["bot"], with_seen=with_seen
        )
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

    def ending_at(self, store: Store, position: int) -> "LiveFeatures":
        """The same values in a snapshot for a version, which says that it includes the store up to `position`."""
        progress = {"store": store.id, "position": position, "arrived": arrival_at(store, position)}
        origin = self.snapshot.origin.model_copy(update=progress | {"keeps_deletions": True})
        features = LiveFeatures.of(replace(self.snapshot, origin=origin), self.converter.digits, store)
        changed = np.unique(np.concatenate([np.empty(0, np.int64), *self.changed_items]))
        return replace(features, rows_to=self.rows_to, changed_items=(changed,))


def _with_every_column(snapshot: FeatureSnapshot, entity: Entity) -> Table:
    table, inputs, id_column = snapshot.table(entity), snapshot.spec.inputs(entity), id_column_of(snapshot.spec, entity)
    lacking = [name for name in inputs if id_column and name != id_column and name not in table.columns]
    return Table(table.index, table.columns | {name: missing_column(inputs[name], len(table)) for name in lacking})
