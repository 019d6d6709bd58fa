"""Writes. Each applies whole or not at all, and is durable and visible before it returns."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from coldrank.errors import BacklogError, RequestError, StateError
from coldrank.events.batch import Events
from coldrank.features.crosses import Entity
from coldrank.features.store import id_column_of
from coldrank.features.values import MISSING, Array, is_missing
from coldrank.live.bodies import MAX_ROW_BYTES, row_keys
from coldrank.live.checkpoints import Checkpointer
from coldrank.live.event_log import events_at, to_bytes
from coldrank.live.features import LiveFeatures
from coldrank.live.histories import with_histories
from coldrank.live.rows import DELETED, stored_rows
from coldrank.live.store import Batch, SeenEvent, Store

log = logging.getLogger("coldrank")
MAX_UNLEARNED = 5_000_000


class Receipt(NamedTuple):
    stored: int
    upgraded: int
    duplicates: int


class Writer:
    """`latest` gives the served model's features, caught up with the store. `show` catches up every worker."""

    def __init__(
        self,
        store: Store,
        latest: Callable[[], LiveFeatures],
        max_unlearned: int = MAX_UNLEARNED,
        show: Callable[[], object] | None = None,
    ) -> None:
        self._store, self._latest, self._max_unlearned, self._show = store, latest, max_unlearned, show or latest
        self._checkpointer = Checkpointer(store)

    def put(self, entity: Entity, given: list[dict[str, Any]]) -> None:
        keys = row_keys(self._latest().snapshot.spec, entity, given)
        if not keys:
            return
        with self._store.exclusive():
            rows, bodies = stored_rows(self._store, entity, keys), {}
            for at, (key, values) in enumerate(zip(keys, given, strict=True)):
                row = rows[key]
                row["values"] |= values
                if "ties" in row:
                    row["ties"] = {name: tie for name, tie in row["ties"].items() if name not in values}
                try:
                    bodies[key] = orjson.dumps(row)
                    if len(orjson.dumps(values)) > MAX_ROW_BYTES:
                        raise RequestError(f"{entity}s[{at}]", f"is past the limit of {MAX_ROW_BYTES:,} bytes")
                except orjson.JSONEncodeError as error:
                    raise RequestError(f"{entity}s[{at}]", "is nested too deeply") from error
            self._store.append({entity: bodies})
        self._show()

    def delete(self, entity: Entity, identifier: Any) -> None:
        spec = self._latest().snapshot.spec
        [key] = row_keys(spec, entity, [{id_column_of(spec, entity) or "": identifier}])
        with self._store.exclusive():
            self._store.append({entity: {key: DELETED}})
        self._show()

    def record(self, sent: Events) -> Receipt:
        """Store the events that are new, and the clicks that upgrade a known one."""
        self._latest()  # a long way to catch up must not keep other writers out
        with self._store.exclusive():
            receipt = self._record(sent)
        self._show()  # duplicates too: the first attempt may have been stored by a process that then died
        try:
            self._checkpointer.save_if_due(self._latest())
        except StateError as error:  # the write itself is stored, and the next one tries again
            log.warning("Could not checkpoint the counters: %s", error)
        return receipt

    def _record(self, sent: Events) -> Receipt:
        store, live, now, ids = self._store, self._latest(), time.time(), sent["id"]
        known = store.seen_events(ids.tolist())
        first: dict[str, int] = {}
        for at, name in enumerate(ids.tolist()):
            if name not in known:
                first.setdefault(name, at)
        clicked = set(ids[sent["label"]].tolist())
        upgraded = [known[name].position for name in clicked & known.keys() if known[name].delay is None]
        if not first and not upgraded:
            return Receipt(0, 0, len(sent))
        if first and (waiting := store.backlog().events) + len(first) > self._max_unlearned:
            raise BacklogError(
                f"events: {waiting:,} are waiting to be learned, and the limit is {self._max_unlearned:,}. Nothing "
                "was stored; send them again once `coldrank learn` has published a version that is served"
            )
        rows = np.fromiter(first.values(), np.int64)
        new = _joined(sent, rows, live).with_facts(label=[name in clicked for name in first], view=True, delay=0.0)
        events = Events.stack([*self._upgrades(np.array(upgraded), live, now), new])
        events = events.take(np.argsort(events["time"], kind="stable"))
        events = events.with_facts(arrived=now, position=store.head() + 1 + np.arange(len(events)))
        events, users = with_histories(events, live.snapshot, store)
        facts = zip(*(events[fact].tolist() for fact in ("id", "position", "view", "label", "delay")), strict=True)
        seen = {
            name: SeenEvent(position if view else known[name].position, delay if click else None)
            for name, position, view, click, delay in facts
        }
        batch = Batch(store.head() + len(events), len(events), now, to_bytes(live.converter.stamped(events).to_arrow()))
        store.append({"user": {key: orjson.dumps(row) for key, row in users.items()}}, batch, seen)
        within = int((new["label"] & ~sent["label"][rows]).sum())
        return Receipt(len(first), len(upgraded) + within, len(sent) - len(first) - len(upgraded) - within)

    def _upgrades(self, positions: Array, live: LiveFeatures, now: float) -> Iterator[Events]:
        """A click repeats its impression's time and columns. The raw values stay with the impression."""
        for shown in map(live.read, events_at(self._store, positions)):
            delays = np.maximum(now - shown["arrived"], 1e-6)
            yield shown.without_values().with_facts(view=False, label=True, delay=delays)


def _joined(sent: Events, rows: Array, live: LiveFeatures) -> Events:
    """New events, with the values of this moment wherever they give none. Histories follow, in order of time."""
    new, spec = sent.take(rows), live.snapshot.spec
    columns = live.snapshot.joined(new.columns, len(new), fill_gaps=True)
    columns |= {name: new.columns.get(name, np.full((len(new), 1), MISSING)) for name in spec.histories()}
    if (item_id := spec.data.item_id) and (gaps := is_missing(columns[item_id])).any():
        raise RequestError(f"events[{rows[gaps.argmax()]}].{item_id}", "an id is required, since this event is new")
    return new.with_columns(columns)
