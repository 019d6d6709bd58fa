"""Writes. Each applies whole or not at all, and is durable and visible before it returns."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import RequestError, StateError
from coldrank.events.batch import Events
from coldrank.features.crosses import Entity
from coldrank.features.store import id_column_of
from coldrank.features.values import MISSING, Array, is_missing
from coldrank.live import checkpoints, outcomes
from coldrank.live.attributes import without_attributes
from coldrank.live.bodies import check_times, row_keys, row_limit
from coldrank.live.delays import Feed
from coldrank.live.erasure import Eraser, is_pending
from coldrank.live.event_log import (
    DELETED,
    LABEL,
    NEWEST,
    batch_of,
    check_label,
    counted_times,
    events_at,
    label_record,
    newest_time,
    note_spec,
)
from coldrank.live.features import LiveFeatures
from coldrank.live.histories import with_histories
from coldrank.live.others import OtherVersions
from coldrank.live.retention import excess, make_room
from coldrank.live.rows import deleted_row, migrated_at, stored_rows
from coldrank.live.settling import click_rate_of, settle, window_of
from coldrank.live.store import SeenEvent, Store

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
        others: Callable[[], OtherVersions] = OtherVersions,
    ) -> None:
        self.others = others
        self._store, self._latest, self._max_unlearned, self._show = store, latest, max_unlearned, show or latest
        self._checkpointer, self._eraser = checkpoints.Checkpointer(store), Eraser(store, latest)
        if migrated_at(store) and store.record(LABEL) is None:  # format 1 did not name its label
            with store.exclusive():
                store.keep({LABEL: store.record(LABEL) or label_record(latest().snapshot.spec)})
        self._noted_spec = latest().snapshot.spec
        note_spec(store, self._noted_spec)
        if is_pending(store):  # a process died in the middle of erasing
            self._eraser.start(wait=False)

    def put(self, entity: Entity, given: list[dict[str, Any]]) -> None:
        snapshot = self._latest().snapshot
        own = without_attributes(snapshot, given) if entity == "item" else given
        if foreign := self.others().columns:
            own = [{name: value for name, value in row.items() if name not in foreign} for row in own]
        keys = row_keys(snapshot.spec, entity, own)
        if not keys:
            return
        with self._store.exclusive():
            rows, bodies = stored_rows(self._store, entity, keys), {}
            for at, (key, values) in enumerate(zip(keys, given, strict=True)):
                row = rows[key]
                row["values"] |= values
                for name in values if "ties" in row else ():
                    row["ties"].pop(name, None)
                    row.get("sources", {}).pop(name, None)
                try:
                    bodies[key] = orjson.dumps(row)
                    if len(orjson.dumps(values)) > (most := row_limit(snapshot.spec, entity)):
                        raise RequestError(f"{entity}s[{at}]", f"is past the limit of {most:,} bytes")
                except orjson.JSONEncodeError as error:
                    raise RequestError(f"{entity}s[{at}]", "is nested too deeply") from error
            self._store.append({entity: bodies})
        self._show()

    def delete(self, entity: Entity, identifier: Any) -> None:
        spec = self._latest().snapshot.spec
        [key] = row_keys(spec, entity, [{id_column_of(spec, entity) or "": identifier}])
        if entity == "user" and _counts_by_users_values(self._latest().snapshot):
            checkpoints.save(self._latest(), self._store)  # or a restart would count their blanked events otherwise
        if entity == "user":
            self.others().checkpoint(self._store, _counts_by_users_values)
        with self._store.exclusive():
            position = self._store.head() + 1
            self._store.append({entity: {key: deleted_row(position)}})
            if entity == "user":
                feed = Feed.of(self._store)
                feed = feed.model_copy(update={"busiest": feed.busiest.without(key)})
                self._store.keep({DELETED: b"%d" % position} | feed.record())
        self._show()
        if entity == "user":
            self._eraser.start(wait=True)

    def record(self, sent: Events, *, final: bool = False) -> Receipt:
        """Store the events that are new, and the labels that upgrade a known one. A log file's labels are `final`."""
        store = self._store
        snapshot = self._latest().snapshot  # catching up now, since a long way must not keep other writers out
        check_times(sent, snapshot)
        if snapshot.spec is not self._noted_spec:
            note_spec(store, snapshot.spec)
            self._noted_spec = snapshot.spec
        if excess(store, len(sent), limit := self._max_unlearned) > 0:
            new = len(set(sent["id"]) - store.seen_events(sent["id"].tolist()).keys())
            if new and excess(store, new, limit) > 0:
                make_room(store, self._latest(), new, limit, self.others())
        with store.exclusive():
            receipt = self._record(sent, final)
        try:
            settle(store, self._latest)
            self._checkpointer.save_if_due(self._latest())
        except StateError as error:  # the write itself is stored, and the next one tries again
            log.warning("Could not settle held impressions, or checkpoint the counters: %s", error)
        self._show()  # duplicates too: the first attempt may have been stored by a process that then died
        return receipt

    def _record(self, sent: Events, final: bool) -> Receipt:
        store, live, now, ids = self._store, self._latest(), time.time(), sent["id"]
        known = store.seen_events(ids.tolist())
        first: dict[str, int] = {}
        for at, name in enumerate(ids.tolist()):
            if name not in known:
                first.setdefault(name, at)
        data, clicked, feed = live.snapshot.spec.data, set(ids[sent["label"]].tolist()), Feed.of(store)
        clicks, late = self._upgrades(sent, known, live, now, feed)
        if not first and not clicks and not late:
            return Receipt(0, 0, len(sent))
        check_label(store, live.snapshot.spec)
        rows, head = np.fromiter(first.values(), np.int64), store.head()
        as_sent = _joined(sent, rows, live)
        new = outcomes.raised(as_sent, outcomes.largest(data, sent, as_sent["id"]))
        new = new.with_facts(label=[name in clicked for name in first], view=True, delay=0.0)
        feed = feed.at(now, new["time"].max(initial=0) / 1e6, len(new))
        for part in clicks:
            feed = feed.with_late_clicks(part["clock"])
        held = not final and len(new) > 0 and window_of(feed, live.snapshot) > 0
        bots = np.zeros(len(new), bool)
        if not final and (user_id := live.snapshot.spec.data.user_id):
            feed = feed.model_copy(update={"busiest": feed.busiest.after(senders := new.columns[user_id][:, 0])})
            bots = feed.busiest.are_bots(senders)

        events = Events.stack([*clicks, *late, new.with_facts(clock=feed.clock, held=held, bot=bots)])
        events = events.take(np.argsort(events["time"], kind="stable"))
        events = events.with_facts(arrived=now, position=head + 1 + np.arange(len(events)))
        events, users = with_histories(events, live.snapshot, store)
        self.others().add_histories(users, live.converter.stamped(events), live.snapshot, store)
        batch = batch_of(live.converter.stamped(events), now)
        store.append({"user": {key: orjson.dumps(row) for key, row in users.items()}}, batch, _marks(events, known))
        feed = feed.with_impressions(new, batch, held).checked(click_rate_of(live.snapshot))
        newest = b"%d" % (newest_time(store, int(counted_times(events).max())) or 0)
        records = {LABEL: label_record(live.snapshot.spec), NEWEST: newest} | ({} if final else feed.record())
        store.keep(records | (outcomes.late_labels_record(store, Events.stack(late), data) if late else {}))
        within = [new["label"] != as_sent["label"]]
        within += [(new.columns[name] != as_sent.columns[name])[:, 0] for name in data.further_labels]
        upgraded = len({name for part in (*clicks, *late) for name in part["id"]}) + int(np.any(within, axis=0).sum())
        return Receipt(len(first), upgraded, len(sent) - len(first) - upgraded)

    def _upgrades(
        self, sent: Events, known: dict[str, SeenEvent], live: LiveFeatures, now: float, feed: Feed
    ) -> tuple[list[Events], list[Events]]:
        """The late clicks, and the late labels, that a write brings for known impressions.

        Each repeats its impression's time and values, and is held for as long as that is.
        """
        data, ids, clicks, late = live.snapshot.spec.data, sent["id"], [], []
        clicked = {name for name in known.keys() & set(ids[sent["label"]].tolist()) if known[name].delay is None}
        labelled = known.keys() & set(ids[outcomes.has_further_label(data, sent)].tolist())
        for shown in map(live.read, events_at(self._store, [known[name].position for name in clicked | labelled])):
            delays, held = np.maximum(now - shown["arrived"], 1e-6), shown["held"] & (shown["position"] > feed.settled)
            repeats = outcomes.as_repeats(shown.with_facts(view=False, delay=delays, held=held), data, self._store)
            is_clicked = np.array([name in clicked for name in repeats["id"].tolist()])
            clicks.append(repeats.take(is_clicked).with_facts(label=True))
            late += [outcomes.risen(repeats, sent, data)] if labelled else []
        return list(filter(len, clicks)), list(filter(len, late))


def _marks(events: Events, known: dict[str, SeenEvent]) -> dict[str, SeenEvent]:
    """What the store is to remember of the ids of the events that it is given."""
    marks = {}
    facts = (events[fact].tolist() for fact in ("id", "position", "view", "label", "delay"))
    for name, position, view, click, delay in zip(*facts, strict=True):
        if view or click:
            marks[name] = SeenEvent(position if view else known[name].position, delay if click else None)
        else:
            marks[outcomes.LATE_PREFIX + name] = SeenEvent(position, None)
    return marks


def _counts_by_users_values(snapshot: FeatureSnapshot) -> bool:
    """Whether a counter that users share reads one of their columns or the context, as one by region does."""
    user_id, theirs = snapshot.spec.data.user_id, snapshot.spec.columns("user", "context").keys()
    return any(user_id not in operands and theirs & set(operands) for operands in snapshot.encoder.tallied.values())


def _joined(sent: Events, rows: Array, live: LiveFeatures) -> Events:
    """New events, with the values of this moment wherever they give none. Histories follow, in order of time."""
    new, spec = sent.take(rows), live.snapshot.spec
    columns = live.snapshot.joined(new.columns | live.converter.inputs(new), len(new), fill_gaps=True)
    columns |= {name: new.columns.get(name, np.full((len(new), 1), MISSING)) for name in spec.histories()}
    columns |= outcomes.outcome_columns(spec.data, new)
    if (item_id := spec.data.item_id) and (gaps := is_missing(columns[item_id])).any():
        raise RequestError(f"events[{rows[gaps.argmax()]}].{item_id}", "an id is required, since this event is new")
    return new.with_columns(columns)
