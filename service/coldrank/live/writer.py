"""Writes. Each applies whole or not at all, and is durable and visible before it returns."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from coldrank.errors import BacklogError, RequestError
from coldrank.features.crosses import Entity
from coldrank.features.values import MISSING, Array, choose, is_missing
from coldrank.live.bodies import MAX_ROW_BYTES, row_keys
from coldrank.live.events import Events
from coldrank.live.features import LiveFeatures
from coldrank.live.rows import DELETED, Row, id_column_of, stored_rows
from coldrank.live.store import Batch, SeenEvent, Store

MAX_UNLEARNED = 5_000_000


class Receipt(NamedTuple):
    stored: int
    upgraded: int
    duplicates: int


class Writer:
    """`latest` gives the served model's overlay, caught up with the store. `show` catches up every worker."""

    def __init__(
        self,
        store: Store,
        latest: Callable[[], LiveFeatures],
        max_unlearned: int = MAX_UNLEARNED,
        show: Callable[[], object] | None = None,
    ) -> None:
        self._store, self._latest, self._max_unlearned, self._show = store, latest, max_unlearned, show or latest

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
        return receipt

    def _record(self, sent: Events) -> Receipt:
        store = self._store
        overlay, now = self._latest(), time.time()
        known = store.seen_events(sent.ids.tolist())
        first: dict[str, int] = {}
        for at, name in enumerate(sent.ids.tolist()):
            if name not in known:
                first.setdefault(name, at)
        clicked = set(sent.ids[sent.facts["click"]].tolist())
        upgraded = [known[name].position for name in clicked & known.keys() if known[name].delay is None]
        if not first and not upgraded:
            return Receipt(0, 0, len(sent))
        if first and (waiting := store.backlog().events) + len(first) > self._max_unlearned:
            raise BacklogError(
                f"events: {waiting:,} are waiting to be learned, and the limit is {self._max_unlearned:,}. Nothing "
                "was stored; send them again once `coldrank learn` has published a version that is served"
            )
        new = self._new(sent, np.fromiter(first.values(), np.int64), clicked, overlay)
        events = Events.stack([*self._upgrades(sorted(upgraded), overlay, now), new])
        order = np.argsort(events.facts["time"], kind="stable")
        events = events.take(order)
        events.facts["arrived"], events.facts["position"] = now, store.head() + 1 + np.arange(len(events))
        users = self._follow_histories(events, overlay)
        seen = {
            name: SeenEvent(position if view else known[name].position, delay if click else None)
            for name, (_, view, click, delay, _, position) in zip(events.ids, events.facts.tolist(), strict=True)
        }
        batch = Batch(store.head() + len(events), len(events), now, events.pack())
        store.append({"user": {key: orjson.dumps(row) for key, row in users.items()}}, batch, seen)
        within = int((new.facts["click"] & ~sent.facts["click"][list(first.values())]).sum())
        return Receipt(len(first), len(upgraded) + within, len(sent) - len(first) - len(upgraded) - within)

    @staticmethod
    def _new(sent: Events, rows: Array, clicked: set[str], overlay: LiveFeatures) -> Events:
        """With the values of this moment wherever they give none. Histories are filled in later, in order of time."""
        new = sent.take(rows)
        new.facts["click"] = [name in clicked for name in new.ids]
        columns = overlay.completed(new.columns, len(new), fill_gaps=True)
        for name in overlay.snapshot.spec.histories():
            columns[name] = new.columns.get(name, np.full((len(new), 1), MISSING))
        if (item_id := overlay.snapshot.spec.data.item_id) and (gaps := is_missing(columns[item_id])).any():
            raise RequestError(f"events[{rows[gaps.argmax()]}].{item_id}", "an id is required, since this event is new")
        return new.with_columns(columns)

    def _upgrades(self, positions: list[int], overlay: LiveFeatures, now: float) -> list[Events]:
        """A click repeats its impression's time and values."""
        parts, waiting = [], np.array(positions, np.int64)
        while len(waiting):
            batch = next(self._store.batches(int(waiting[0]) - 1))
            part = Events.unpack(batch.payload).take(waiting[waiting <= batch.end] - batch.end - 1)
            part.facts["view"], part.facts["click"], part.facts["delay"] = False, True, max(now - batch.arrived, 1e-6)
            parts.append(part.with_columns(overlay.completed(part.columns, len(part))))
            waiting = waiting[waiting > batch.end]
        return parts

    def _follow_histories(self, events: Events, overlay: LiveFeatures) -> dict[int, Row]:
        """Give each event, in place, the history of its moment unless it came with one. Returns the users who clicked.

        Events of one time see none of each other, even when they arrive in different writes.
        """
        spec = overlay.snapshot.spec
        if not spec.histories():
            return {}
        keys = events.columns[spec.data.user_id or ""][:, 0]
        stored = overlay.stored("user", keys, overlay.snapshot.users.index.find(keys), list(spec.histories()))
        rows, changed = stored_rows(self._store, "user", np.unique(keys).tolist()), {}
        moments = list(zip(keys.tolist(), events.facts["time"].tolist(), events.facts["click"].tolist(), strict=True))
        for name, history in spec.histories().items():
            seen, latest = np.full((len(events), history.length), MISSING), dict[int, list[int]]()
            for at, (user, moment, click) in enumerate(moments):
                if user not in latest:
                    latest[user] = _present(stored[name][at])
                ties = rows[user].setdefault("ties", {})
                before = ties[name][1] if name in ties and ties[name][0] == moment else latest[user]
                seen[at, : len(before)] = before[: history.length]
                if click and user != MISSING:
                    latest[user] = (_present(events.columns[history.history][at]) + latest[user])[: history.length]
                    ties[name], rows[user]["values"][name], changed[user] = (moment, before), latest[user], rows[user]
            own = ~events.facts["view"] | ~is_missing(events.columns[name])
            events.columns[name] = choose(own, events.columns[name], seen)
        return changed


def _present(keys: Array) -> list[int]:
    return [key for key in keys.tolist() if key != MISSING]
