"""Feedback events as columns, and their stored form."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import orjson

from coldrank.features.layers import stacked
from coldrank.features.values import Array, Columns, take
from coldrank.live.store import Batch

FACTS = np.dtype(
    [
        ("time", "<i8"),  # microseconds since 1970, as the client gave it
        ("view", "?"),  # false for a click that upgraded an earlier event, whose time and values it repeats
        ("click", "?"),
        ("delay", "<f8"),  # of such a click, in seconds since its impression arrived
        ("arrived", "<f8"),
        ("position", "<i8"),
    ]
)


@dataclass(frozen=True)
class Events:
    ids: Array  # of Python strings
    facts: Array  # of FACTS
    columns: Columns  # raw values and histories

    @classmethod
    def of(cls, ids: Sequence[str], times: Array, clicks: Array, columns: Columns) -> "Events":
        facts = np.zeros(len(ids), FACTS)
        facts["time"], facts["view"], facts["click"] = times, True, clicks
        return cls(np.array(ids, object), facts, columns)

    def __len__(self) -> int:
        return len(self.facts)

    def take(self, rows: Array | slice) -> "Events":
        return Events(self.ids[rows], self.facts[rows], take(self.columns, rows))

    def with_columns(self, columns: Columns) -> "Events":
        return replace(self, columns=columns)

    @classmethod
    def stack(cls, parts: Sequence["Events"]) -> "Events":
        ids, facts = np.concatenate([part.ids for part in parts]), np.concatenate([part.facts for part in parts])
        return cls(ids, facts, stacked([part.columns for part in parts]))

    def pack(self) -> bytes:
        """A line of JSON, then the arrays that it describes."""
        layout = [(name, column.dtype.str, column.shape[1]) for name, column in self.columns.items()]
        arrays = [array.tobytes() for array in (self.facts, *self.columns.values())]
        return zlib.compress(b"".join([orjson.dumps([self.ids.tolist(), layout]), b"\n", *arrays]), 1)

    @classmethod
    def unpack(cls, payload: bytes) -> "Events":
        header, _, data = zlib.decompress(payload).partition(b"\n")
        ids, layout = orjson.loads(header)
        facts = np.frombuffer(data, FACTS, len(ids))
        columns, offset = {}, facts.nbytes
        for name, kind, width in layout:
            columns[name] = np.frombuffer(data, kind, len(ids) * width, offset).reshape(len(ids), width)
            offset += columns[name].nbytes
        return cls(np.array(ids, object), facts, columns)

    @classmethod
    def after(cls, position: int, batch: Batch) -> "Events":
        """The part of a batch that follows a position."""
        events = cls.unpack(batch.payload)
        return events if batch.end - batch.size >= position else events.take(slice(position - batch.end, None))
