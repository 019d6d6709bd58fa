"""One row for each impression in a stretch of the event log, with the clicks that came later merged into it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from coldrank.events.batch import Events
from coldrank.events.exported import EVENT_ID, SOURCE, SOURCE_TYPE, rise_of
from coldrank.events.labels import is_amount, parse_outcome
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, Array, BadValue
from coldrank.kinds import kind_of
from coldrank.live.event_log import counted_times, from_bytes, to_bytes
from coldrank.live.export.values import Texts, raw_values
from coldrank.live.outcomes import before
from coldrank.live.rows import deleted_at, migrated_at
from coldrank.live.store import Rows, Store
from coldrank.spec import Data, Spec

_OWN = ("key", "position", "arrived")  # the fields of `SOURCE_TYPE` that are about the impression itself


@dataclass
class Tally:
    """What an export held, and what it left out."""

    rows: int = 0
    merged: int = 0  # clicks that came after their impression had been counted
    repeated: int = 0  # rows for an impression from before the file, which has had a late label since
    waiting: int = 0  # impressions whose clicks may still come
    of_deleted_users: int = 0
    of_bots: int = 0


def deleted_users(written: Rows, migrated_at: int) -> dict[int, int]:
    """By key: the position of the user's last deletion."""
    rows = ((key, orjson.loads(body)) for key, body in written.get("user", {}).items() if b'"hides"' in body)
    return {key: position for key, row in rows if (position := deleted_at(row, migrated_at))}


class ExportRows:
    """Takes events with `add`, and then gives the rows as `tables`.

    A click can follow its impression by any distance, and a column can first appear in the last event. So the events
    wait in the `spool` file meanwhile, and only the late labels stay in memory.
    """

    def __init__(self, spec: Spec, store: Store, settled: int, spool: IO[bytes], *, with_waiting: bool) -> None:
        """No impression up to the position `settled` is still held."""
        self._spec, self._settled, self._with_waiting = spec, settled, with_waiting
        self._written = store.changed(0)[1]
        self._spool, self._sizes, self._late = spool, list[int](), list[pa.Table]()
        self._types: dict[str, list[pa.DataType]] = {EVENT_ID: []}  # by column: those that all its values fit
        self.deleted_users, self.tally = deleted_users(self._written, migrated_at(store)), Tally()
        self._deleted = KeyIndex(np.fromiter(self.deleted_users, np.int64))
        self._deleted_at = np.fromiter([*self.deleted_users.values(), 0], np.int64)

    def add(self, events: Events) -> None:
        events, data = self._wanted(events), self._spec.data
        if not len(events):
            return
        values, counted, views = raw_values(events, self._spec, self._written), ~events["held"], events.views
        names = zip(events["id"].tolist(), events["time"].view(np.uint64).tolist(), strict=True)
        clicked = ~views & counted & events["label"]
        columns = {
            "key": np.array([xxh3_64_intdigest(name.encode(), time) >> 1 for name, time in names], np.int64),
            "position": pa.array(events["position"], mask=~(views & counted)),
            "arrived": pa.array(events["arrived"], mask=~views),
            "click_position": pa.array(events["position"], mask=~clicked),
            "click_arrived": pa.array(events["arrived"], mask=~clicked),
            "late_position": pa.array(events["position"], mask=views | ~counted),
            "label 0": events["label"],
        }
        for at, name in enumerate(data.further_labels, 1):
            label = _further_label(data, name, values.get(name, pa.nulls(len(events), pa.string())))
            rise = label - events.columns.get(before(name), label[:, None])[:, 0]
            columns |= {f"label {at}": label, rise_of(name): rise * counted}
        self._late.append((table := pa.table(columns)).filter(~views).drop_columns(["position", "arrived"]))
        values = {name: each for name, each in values.items() if name not in (SOURCE, data.time, *data.labels)}
        values[EVENT_ID] = events.table["id"].combine_chunks()
        self._note_types(values)
        values |= {data.time: pa.array(counted_times(events))} if data.time else {}
        table = table.append_column("values", pa.StructArray.from_arrays(list(values.values()), list(values)))
        self._sizes.append(self._spool.write(to_bytes(table)))

    def _wanted(self, events: Events) -> Events:
        """An impression that was held and has been settled is left to its copy, which has its click too."""
        user_id, held = self._spec.data.user_id, events["held"]
        impressions = events.views & (~held | (events["position"] > self._settled))
        erased = ~events.has_values & bool(self.deleted_users)
        if user_id in events.columns:
            users = events.columns[user_id][:, 0]
            erased &= users == MISSING  # since no event of state format 1 has values
            erased |= self._deleted_at[self._deleted.find(users)] >= events["position"]
        self.tally.of_deleted_users += int((impressions & erased).sum())
        self.tally.of_bots += int((impressions & ~erased & events["bot"]).sum())
        kept = (impressions | ~events.views) & ~erased & ~events["bot"]
        self.tally.waiting += int((kept & impressions & held).sum())
        return events.take(kept if self._with_waiting else kept & ~held)

    def _note_types(self, values: Texts) -> None:
        """Values are stored as text. A column is written as numbers if that changes the meaning of none of them."""
        inputs = self._spec.inputs()
        for name, texts in values.items():
            form = kind_of(inputs[name]).raw_form if name in inputs else "code"
            is_number = form == "number" or name in (self._spec.data.position, self._spec.train.teacher_column)
            possible = [pa.int64()] * (form in ("code", "number")) + [pa.float64()] * is_number
            self._types[name] = [each for each in self._types.get(name, possible) if _fits(texts, each)]

    def schema(self) -> pa.Schema:
        data = self._spec.data
        fields = {name: [*types, pa.string()][0] for name, types in self._types.items()}
        fields |= {data.time: pa.timestamp("us")} if data.time else {}
        for name in data.labels:
            fields[name] = pa.float32() if name != data.label and is_amount(data, name) else pa.int8()
        rises = [pa.field(rise_of(name), pa.float32()) for name in data.further_labels]
        return pa.schema(fields | {SOURCE: pa.struct([*SOURCE_TYPE, *rises])})

    def tables(self) -> Iterator[pa.Table]:
        if not self._sizes:
            return
        late, schema = pa.concat_tables(self._late), self.schema()
        rises = set(map(rise_of, self._spec.data.further_labels))
        merges = {name: "sum" if name in rises else "max" for name in late.column_names[1:]}
        late = late.group_by("key").aggregate(list(merges.items()))
        late = late.rename_columns({f"{name}_{merge}": name for name, merge in merges.items()})
        index = KeyIndex(np.array(late["key"]))
        has_row = np.zeros(len(late) + 1, bool)  # the last place takes the events without a late label
        self._spool.seek(0)
        for size in self._sizes:
            table = from_bytes(self._spool.read(size))
            places, views = index.find(np.array(table["key"])), np.asarray(table["arrived"].is_valid())
            has_row[places[views]] = True
            own = late.take(pa.array(places, mask=places < 0))
            is_last = np.asarray(pc.equal(own["late_position"], table["late_position"]).fill_null(False))
            kept = views | (is_last & ~has_row[places])
            yield self._merged(table.filter(kept), own.filter(kept), schema)

    def _merged(self, events: pa.Table, late: pa.Table, schema: pa.Schema) -> pa.Table:
        """`late` has the largest of each event's late labels, or nulls."""
        columns = dict(zip(events["values"].type.names, events["values"].flatten(), strict=True))
        for at, name in enumerate(self._spec.data.labels):
            own, later = (each[f"label {at}"].cast(schema.field(name).type) for each in (events, late))
            columns[name] = pc.max_element_wise(own, later)
        fields = list(schema.field(SOURCE).type)
        source = [(events if each.name in _OWN else late)[each.name].cast(each.type) for each in fields]
        columns[SOURCE] = pa.StructArray.from_arrays([each.combine_chunks() for each in source], fields=fields)
        self.tally.rows += len(events)
        self.tally.merged += pc.count(late["click_position"].filter(events["arrived"].is_valid())).as_py()
        self.tally.repeated += events["arrived"].null_count
        arrays = [columns.get(each.name, pa.nulls(len(events))).cast(each.type) for each in schema]
        return pa.Table.from_arrays(arrays, schema=schema)


def _further_label(data: Data, name: str, texts: pa.Array) -> Array:
    """A value that is no label, which an earlier spec let through as an ignored column, is empty."""
    while True:
        try:
            return parse_outcome(data, name, texts)[:, 0]
        except BadValue as error:
            texts = pc.if_else(pc.equal(texts, texts[error.position]), None, texts)


def _fits(texts: pa.Array, kind: pa.DataType) -> bool:
    with suppress(pa.ArrowInvalid):
        numbers = texts.cast(kind)
        return bool(numbers.cast(pa.string()).equals(texts) or pa.types.is_floating(kind))
    return False
