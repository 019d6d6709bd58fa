"""A source's rows as batches of columns, through the encoder that also serves."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.values import MISSING, Array, BadValue, Columns, is_missing, to_column
from coldrank.spec import Column, Spec
from coldrank_training.data import cells, times
from coldrank_training.data.files import Source
from coldrank_training.data.sheet import Sheet
from coldrank_training.data.spellings import Spellings

_FIXES = {
    "number": "Mend it, list it in data.csv.missing if it means no value, or make the column a category",
    "category": "Export the column again, or make it a number",
    "list": "Export the column again",
}


class ColumnReader:
    """Encodes some of a sheet's columns. How each is spelt is settled once, on the whole sheet."""

    def __init__(
        self,
        sheet: Sheet,
        columns: Mapping[str, Column],
        ids: Collection[str | None] = (),
        spellings: Spellings | None = None,
    ) -> None:
        self._sheet = sheet
        self._columns = columns
        self._spellings = spellings
        self._sql = {
            name: cells.identifier(sheet, name) if name in ids else cells.feature(sheet, name, column)
            for name, column in columns.items()
        }

    def read(self, rows: range, filled: str | None = None) -> Columns:
        """The columns at `rows`. The id column `filled` may have no gaps."""
        columns = {name: self._encode(name, rows) for name in self._columns}
        if filled and (gaps := is_missing(columns[filled])).any():
            problem = "the id is empty. Fill it in, or remove the row"
            raise self._sheet.error(filled, problem, rows[int(gaps.argmax())])
        return columns

    def _encode(self, name: str, rows: range) -> Array:
        column = self._columns[name]
        values = self._sheet.fetch(self._sql[name], rows)
        if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "if":
            values = values.filled(MISSING if values.dtype.kind == "i" else np.nan)
        try:
            encoded = to_column(values, column)
        except BadValue as error:
            raise self._sheet.error(name, f"{error}. {_FIXES[column.kind]}", rows[error.position]) from error
        if self._spellings is not None and column.kind != "number":
            self._spellings.note(name, column, values, encoded)
        return encoded


def log_batches(
    source: Source, spec: Spec, elsewhere: Collection[str], spellings: Spellings | None, needs_teacher: bool
) -> Iterator[Events]:
    """A log before any join. A column that is known `elsewhere` may be absent from a file, and so from its batches."""
    data, teacher = spec.data, spec.train.teacher_column
    columns = spec.columns("user", "context", "item")
    for sheet in source.sheets([*columns, *filter(None, (data.label, data.time, teacher))]):
        own = {name: column for name, column in columns.items() if name not in elsewhere or sheet.matches(name)}
        reader = ColumnReader(sheet, own, (data.user_id, data.item_id), spellings)
        label = cells.label(sheet, data.label)
        time = times.microseconds(sheet, data.time) if data.time else None
        taught = cells.probability(sheet, teacher) if teacher and (needs_teacher or _is_full(sheet, teacher)) else None
        for rows in sheet.batches():
            moments, probabilities = (None if sql is None else sheet.fetch(sql, rows) for sql in (time, taught))
            yield Events.of(
                reader.read(rows, data.item_id), sheet.fetch(label, rows), time=moments, teacher=probabilities
            )


def _is_full(sheet: Sheet, name: str) -> bool:
    return bool(sheet.matches(name)) and sheet.ask(f"count({sheet.text(name)})")[0] == sheet.rows


def table_batches(source: Source, columns: Mapping[str, Column], spellings: Spellings) -> Iterator[Columns]:
    """A side table's id, and those of `columns` that its first file has."""
    own = None
    for sheet in source.sheets(columns):
        own = own or {name: column for name, column in columns.items() if sheet.matches(name)}
        reader = ColumnReader(sheet, own, (source.key,), spellings)
        yield from (reader.read(rows, source.key) for rows in sheet.batches())
