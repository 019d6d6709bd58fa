"""One file's rows in DuckDB. Columns are called c0, c1 and so on there, so that no column's name enters SQL."""

from collections.abc import Iterable, Iterator
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from coldrank.errors import DataError, shown, suggest
from coldrank.features.values import Array
from coldrank.spec import Csv, Format
from coldrank_training.data.database import Database, among, fits

Rows = range | Array  # in ascending order
BATCH_ROWS = 250_000
INTEGER_TYPES = ("BOOLEAN", "TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
FLOAT_TYPES = ("FLOAT", "DOUBLE")


def folded(name: str) -> str:
    """What the spellings of one header share: `User ID`, `userId`, `user_id` and numpy's `# user_id`."""
    return "".join(name.removeprefix("# ").casefold().replace("_", "").split(" ")).strip()


class Sheet:
    def __init__(self, file: Path, db: Database, names: list[str], csv: Csv, format: Format) -> None:
        self.file = file
        self.starts = {0: file}  # where each file's rows start, in a sheet that joins several
        self.mixed_marks = set[str]()  # and the columns whose decimal mark differs between those files
        self.names = names
        self.csv = csv
        self.format = format  # its delimiter is None unless the file is delimited text
        self._db = db
        self._types = {cell: kind for cell, kind, *_ in db.sql("DESCRIBE sheet").fetchall()}
        self._answers: dict[str, tuple[Any, ...]] = {}
        self.rows: int = self.ask("count(*)")[0]

    def with_missing(self, texts: Iterable[str]) -> "Sheet":
        """The same rows, where these texts too stand for no value."""
        sheet = copy(self)
        sheet.csv = self.csv.model_copy(update={"missing": (*self.csv.missing, *texts)})
        return sheet

    def matches(self, name: str) -> list[int]:
        """The positions of the columns that go by this name, in its exact spelling if the file has that."""
        exact = [i for i, other in enumerate(self.names) if other == name]
        return exact or [i for i, other in enumerate(self.names) if folded(other) == folded(name)]

    def require(self, name: str) -> str:
        """The column's name in SQL."""
        found = self.matches(name)
        if len(found) > 1:
            raise DataError(f"{self.file}: {len(found)} columns are named {name!r}; rename or remove all but one")
        if not found:
            some = ", ".join(map(shown, self.names[:12])) + (", ..." if len(self.names) > 12 else "")
            problem = f"{self.file}: no column {name!r}{suggest(name, self.names)}; it has {some}"
            if self.format.delimiter and len(self.names) == 1:
                problem += ". Set data.csv.delimiter or data.csv.encoding, and check data.formats"
            elif self.format.delimiter and not all(other[0].isalpha() for other in self.names):
                problem += ". Without a header, a log needs data.csv.names, and a side table `names` in data.formats"
            raise DataError(problem)
        return f"c{found[0]}"

    def type_of(self, name: str) -> str:
        return str(self._types[self.require(name)])

    def is_typed_number(self, name: str) -> bool:
        return self.type_of(name) in INTEGER_TYPES + FLOAT_TYPES

    def text(self, name: str) -> str:
        """SQL for a column as trimmed text, null where it is blank or in `csv.missing`."""
        return f"nullif(trim({self.value(name)}::VARCHAR), '')"

    def value(self, name: str) -> str:
        """SQL for a column in its own type, null where it is in `csv.missing`."""
        cell = self.require(name)
        if not self.csv.missing:
            return cell
        return f"(CASE WHEN NOT {among(f'trim({cell}::VARCHAR)', self.csv.blanks())} THEN {cell} END)"

    def ask(self, *aggregates: str) -> tuple[Any, ...]:
        """SQL aggregates over all rows."""
        return self._answer(f"SELECT {', '.join(aggregates)} FROM sheet")

    def survey(self, name: str, *aggregates: str) -> tuple[Any, ...]:
        """SQL aggregates over a column's distinct texts, which they call v."""
        texts = f"SELECT DISTINCT {self.text(name)} AS v FROM (SELECT DISTINCT {self.require(name)} FROM sheet)"
        return self._answer(f"SELECT {', '.join(aggregates)} FROM ({texts}) WHERE v IS NOT NULL")

    def some_texts(self, name: str, most: int = 20_000) -> list[str]:
        """Distinct ones, the same on every run."""
        query = f"SELECT DISTINCT {self.text(name)} AS v FROM sheet WHERE v IS NOT NULL ORDER BY hash(v) LIMIT {most}"
        return [text for (text,) in self._db.sql(query).fetchall()]

    def first_values(self, name: str, most: int) -> pa.Array:
        """In the column's own type, and without nulls."""
        query = f"SELECT {self.value(name)} AS v FROM sheet WHERE v IS NOT NULL LIMIT {most}"
        return self._db.sql(query).to_arrow_table()["v"].combine_chunks()

    def any_value(self, name: str, pattern: str) -> bool:
        return bool(self.survey(name, f"bool_or({fits('v', pattern)})")[0])

    def every_value(self, name: str, pattern: str) -> bool:
        """False for a column with no values."""
        return bool(self.survey(name, f"bool_and({fits('v', pattern)})")[0])

    def _answer(self, query: str) -> tuple[Any, ...]:
        if query not in self._answers:
            self._answers[query] = self._db.sql(query).fetchall()[0]
        return self._answers[query]

    def batches(self, most: int | None = None) -> Iterator[range]:
        size = min(most or BATCH_ROWS, BATCH_ROWS)
        return (range(start, min(start + size, self.rows)) for start in range(0, self.rows, size))

    def fetch(self, value: str, rows: Rows) -> pa.Array:
        """The SQL `value` of these rows, in the file's order. DuckDB may lose that, and is slow to sort it back."""
        if isinstance(rows, range):
            wanted = f"rowid >= {rows.start} AND rowid < {rows.stop}"
        else:
            self._db.register("wanted", pa.table({"row": rows}))
            wanted = "rowid IN (FROM wanted)"
        found = self._db.sql(f"SELECT rowid AS row, {value} AS v FROM sheet WHERE {wanted}").to_arrow_table()
        return found["v"].take(np.argsort(found["row"], kind="stable")).combine_chunks()

    def stream(self) -> tuple[list[str], pa.RecordBatchReader]:
        """Each column's type, and every row."""
        return list(self._types.values()), self._db.table("sheet").to_arrow_reader()

    def error(self, name: str, problem: str, row: int | None = None) -> DataError:
        if row is None:
            return DataError(f"{self.file}, column {name!r}: {problem}")
        start = max(start for start in self.starts if start <= row)
        return DataError(f"{self.starts[start]}, column {name!r}, data row {row - start + 1}: {problem}")

    def refuse(self, name: str, condition: str, problem: str) -> None:
        """Raises for the first row that meets an SQL condition, with its value in front of `problem`."""
        query = f"SELECT rowid, {self.require(name)}::VARCHAR FROM sheet WHERE {condition} ORDER BY rowid LIMIT 1"
        for row, value in self._db.sql(query).fetchall():
            raise self.error(name, f"{shown(value) if value else 'an empty value'} {problem}", row)
