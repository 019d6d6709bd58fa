"""Stored rows and events, as one model reads them. They may have been written under a model with another spec."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.respell import Respeller
from coldrank.features.table import Table
from coldrank.features.values import Array, BadValue, Columns, choose, missing_column
from coldrank.live.bodies import read_events
from coldrank.live.outcomes import outcome_columns
from coldrank.live.rows import Row, deleted_at
from coldrank.request import read_column


class Converter:
    def __init__(self, snapshot: FeatureSnapshot, digits: dict[str, int], migrated_at: int) -> None:
        """`migrated_at` stands in for the position of a deletion that state format 1 did not record.

        A user who had come back by then goes on as before, since their earlier and later events cannot be told apart.
        """
        self._migrated_at, self._histories = migrated_at, snapshot.spec.histories()
        self.digits, self._inputs, self._spec = digits, snapshot.spec.inputs(), snapshot.spec
        self.respell = Respeller(snapshot.spec.data, snapshot.encoder.bags.values())
        self._definitions = {name: column.model_dump_json().encode() for name, column in self._inputs.items()}
        self._types = {name: missing_column(column, 0).dtype for name, column in self._inputs.items()}

    def rows(self, base: Table, bodies: Mapping[int, bytes]) -> tuple[Table, Table]:
        """Whole rows, with what `base` has for the columns that were never written, and the deletions among them."""
        rows: list[Row] = list(map(orjson.loads, bodies.values()))
        keys, values = np.fromiter(bodies, np.int64, len(bodies)), list(map(self._values, rows))
        under = np.where(["hides" in row for row in rows], -1, base.index.find(keys))
        columns = {name: base.read(name, under) for name in base.columns}
        for name in columns.keys() & set().union(*values):
            written = self._column(name, [each.get(name) for each in values])
            columns[name] = choose(np.array([name in each for each in values]), written, columns[name])
        hidden = [at for at, row in enumerate(rows) if "hides" in row]
        deletions = {
            "position": np.array([[deleted_at(rows[at], self._migrated_at)] for at in hidden]),
            "gone": np.array([["gone" in rows[at]] for at in hidden]),
        }
        return Table(KeyIndex(keys), columns), Table(KeyIndex(keys[hidden]), deletions)

    def _values(self, row: Row) -> dict[str, Any]:
        """Without a history that has the name of one of this model's, but holds another column's values."""
        sources = row.get("sources", {})
        other = [
            name for name in sources.keys() & self._histories.keys() if sources[name] != self._histories[name].history
        ]
        return {name: value for name, value in row["values"].items() if name not in other} if other else row["values"]

    def stamped(self, events: Events) -> Events:
        """With a note of how this model defines each of their `columns`, for whichever model reads them later."""
        return replace(events, table=events.table.replace_schema_metadata(self._definitions))

    def feedback(self, rows: list[dict[str, Any]], foreign: Collection[str] = ()) -> Events:
        """The events of a write. They are stamped, since another model may be served by the time they are stored."""
        return self.stamped(read_events(self._spec, self.digits, rows, self.respell, foreign))

    def columns(self, events: Events) -> Columns:
        """This model's outcomes, and its `inputs`."""
        return outcome_columns(self._spec.data, events) | self.inputs(events)

    def inputs(self, events: Events) -> Columns:
        """Those of this model's inputs that the events have. One that was defined otherwise is parsed again."""
        stamps, columns = events.table.schema.metadata or {}, Columns()
        for name, definition in self._definitions.items():
            kept = events.columns.get(name)
            fits = kept is not None and kept.dtype == self._types[name]
            if kept is not None and fits and stamps.get(name.encode(), definition) == definition:
                columns[name] = kept
            elif name in events.values:
                columns[name] = self._column(name, events.values[name].to_pylist())
            elif kept is not None and fits:
                columns[name] = kept
        return columns

    def lacks(self, columns: Columns) -> bool:
        return not columns.keys() >= self._inputs.keys()

    def _column(self, name: str, raw: list[Any]) -> Array:
        """A value that suited the model of its day and does not suit this one is missing."""
        raw, column, digits = self.respell(name, raw), self._inputs[name], self.digits.get(name, 0)

        def suits(value: Any) -> bool:
            try:
                read_column([value], column, 0)
            except BadValue:
                return False
            return True

        try:
            return read_column(raw, column, digits)
        except BadValue:
            return read_column([value if suits(value) else None for value in raw], column, digits)
