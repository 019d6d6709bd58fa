"""A batch of events."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from coldrank.features.values import Array, Columns, stack, take

# What a batch may know about each event. Only the label is always there.
FACTS = {
    "label": pa.bool_(),  # whether the item was clicked
    "time": pa.int64(),  # when it was shown, in microseconds since 1970
    "request": pa.int64(),  # a key that the events which were shown together share
    "chance": pa.float32(),  # of a drawn row: its chance of being kept as a negative, over that as a positive
    "shown": pa.int64(),  # its own time, while rows are ordered by another
    "teacher": pa.float32(),  # the score in `train.teacher_column`, or NaN
    "group": pa.int64(),  # the key of the value that `evaluate --by` files it under
    "baseline": pa.float64(),  # the score that its item's popularity gives it
    "id": pa.string(),  # the `event_id` of feedback
    # False for a click that came after its impression, whose time and values it repeats. In a log file, false for a
    # candidate that the ranker scored and did not show, which has no click.
    "view": pa.bool_(),
    "delay": pa.float64(),  # of such a click, in seconds
    "arrived": pa.float64(),  # when the event log took it, in seconds since 1970
    "position": pa.int64(),  # in the event log, or in a log that is being scored
    "clock": pa.float64(),  # the feed's own clock when its impression arrived
    "bot": pa.bool_(),  # whether its user sends so much that it counts only towards their own counters
    "held": pa.bool_(),  # whether it is waiting for its label to mature, so that a later copy of it counts instead
}
_VALUES = "values"


@dataclass(frozen=True)
class Events:
    """`table` has a row per event: its `FACTS`, and under `values` its raw values, as the log or the client gave them.

    `columns` is what one model reads of the events: those values as keys and numbers, the values that the user and
    item tables added, any counters and histories, and the spec's `data.outcomes`.
    """

    table: pa.Table
    columns: Columns

    @classmethod
    def of(cls, columns: Columns, labels: Array, values: pa.Table | None = None, **facts: Any) -> "Events":
        """A fact that is None is left out."""
        table = pa.table({"label": labels > 0})
        if values is not None and values.num_columns:
            table = table.append_column(_VALUES, values.to_struct_array())
        return cls(table, columns).with_facts(**facts)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, fact: str) -> Array:
        """Read-only."""
        return np.asarray(self.table[fact].to_numpy())

    def _optional(self, fact: str) -> Array | None:
        return self[fact] if fact in self.table.column_names else None

    @cached_property
    def labels(self) -> Array:
        """float32 [n], 0 or 1."""
        return self["label"].astype(np.float32)

    @property
    def times(self) -> Array | None:
        return self._optional("time")

    @property
    def requests(self) -> Array | None:
        return self._optional("request")

    @property
    def groups(self) -> Array | None:
        return self._optional("group")

    @property
    def chances(self) -> Array | None:
        return self._optional("chance")

    @property
    def teacher(self) -> Array | None:
        return self._optional("teacher")

    @property
    def views(self) -> Array:
        """bool [n]."""
        views = self._optional("view")
        return np.ones(len(self), bool) if views is None else views

    @property
    def values(self) -> dict[str, pa.ChunkedArray]:
        """The raw values, by column."""
        if _VALUES not in self.table.column_names:
            return {}
        return dict(zip(self.table[_VALUES].type.names, self.table[_VALUES].flatten(), strict=True))

    @property
    def has_values(self) -> Array:
        """bool [n]. A stored event lacks raw values once its user is deleted, and in state format 1."""
        if _VALUES not in self.table.column_names:
            return np.zeros(len(self), bool)
        return np.asarray(self.table[_VALUES].is_valid())

    def draws(self, seed: int) -> Array:
        """A number in [0, 1) for each event that follows from its id, so an impression and its click get the same."""
        return np.array([xxh3_64_intdigest(name.encode(), seed) for name in self["id"]], np.float64) / 2.0**64

    def with_facts(self, **facts: Any) -> "Events":
        """Each is a sequence with a value per event, or one value for all."""
        arrays = dict(zip(self.table.column_names, self.table.columns, strict=True))
        for name, given in facts.items():
            if given is not None:
                arrays[name] = pa.array(np.full(len(self), given) if np.isscalar(given) else given, FACTS[name])
        return replace(self, table=pa.table(arrays))

    def with_columns(self, columns: Columns) -> "Events":
        return replace(self, columns=columns)

    def with_value(self, name: str, texts: pa.Array) -> "Events":
        """With these raw values in one column, but where they are null or the event has no raw values."""
        if not (values := {each: column.combine_chunks() for each, column in self.values.items()}):
            return self
        values[name] = pc.coalesce(texts, values[name].cast(texts.type)) if name in values else texts
        nested = pa.StructArray.from_arrays(list(values.values()), list(values), mask=pa.array(~self.has_values))
        return replace(self, table=self.table.set_column(self.table.column_names.index(_VALUES), _VALUES, nested))

    def without_values(self, rows: Array | None = None) -> "Events":
        """Without the raw values of all the events, or of those in a mask. Nothing of them stays in the buffers."""
        if _VALUES not in self.table.column_names:
            return self
        table = self.table.drop_columns(_VALUES)
        if rows is not None:
            table = table.append_column(_VALUES, self.table[_VALUES].take(pa.array(np.arange(len(self)), mask=rows)))
        return replace(self, table=table)

    def take(self, rows: Array | slice) -> "Events":
        """`rows` is a slice, positions or a mask."""
        if isinstance(rows, slice):
            return Events(self.table[rows], take(self.columns, rows))
        return Events(
            self.table.filter(rows) if rows.dtype == bool else self.table.take(rows), take(self.columns, rows)
        )

    @classmethod
    def stack(cls, parts: Sequence["Events"]) -> "Events":
        """Batches with the same `columns`, end to end. A fact that only some have is left out."""
        tables = [part.table for part in parts]
        table = pa.concat_tables(tables, promote_options="permissive")
        shared = [name for name in table.column_names if name == _VALUES or not table[name].null_count]
        return cls(table.select(shared), {name: stack([p.columns[name] for p in parts]) for name in parts[0].columns})

    def to_arrow(self) -> pa.Table:
        """One table that holds the `columns` too, to be written as Arrow IPC."""
        if not self.columns:
            return self.table
        lists = [pa.FixedSizeListArray.from_arrays(each.ravel(), each.shape[1]) for each in self.columns.values()]
        return self.table.append_column("columns", pa.StructArray.from_arrays(lists, list(self.columns)))

    @classmethod
    def from_arrow(cls, table: pa.Table) -> "Events":
        """The inverse of `to_arrow`. The `columns` are read-only."""
        if "columns" not in table.column_names:
            return cls(table, {})
        nested = table["columns"].combine_chunks()
        columns = {
            name: lists.flatten().to_numpy().reshape(len(lists), lists.type.list_size)
            for name, lists in zip(nested.type.names, nested.flatten(), strict=True)
        }
        return cls(table.drop_columns("columns"), columns)
