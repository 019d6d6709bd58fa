"""A source's rows as batches of raw values and of the columns that come of them, through the code that also serves."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.events.batch import Events
from coldrank.events.labels import NUMBER, is_amount, is_empty, parse_amounts, parse_labels, parse_outcome
from coldrank.events.requests import request_keys
from coldrank.events.times import parse_times
from coldrank.features.hashing import mix, salt
from coldrank.features.values import Array, BadValue, Columns, is_missing, missing_column, to_column
from coldrank.kinds import kind_of
from coldrank.kinds.time import seconds
from coldrank.spec import Column, Data, Format, Spec
from coldrank_training.data import cells
from coldrank_training.data.files import Source
from coldrank_training.data.kinds import CATEGORY
from coldrank_training.data.notation import SMALL_TIMES, guess_notation
from coldrank_training.data.sheet import Rows, Sheet

_BATCH_SIZE = 1 << 23
_LABEL_ADVICE = "Recode the column, or remove such rows"
_UNSHOWN_ADVICE = "A candidate that was not shown needs your ranker's score, in train.teacher_column (--teacher-column)"
_TIME_ADVICE = "Every row needs a time; for an unusual spelling set data.csv.time_format, such as '%d.%m.%Y %Hh%M'"
_SERIAL_DATE = "looks like a spreadsheet's serial date, which counts days since 1900. Export the column as dates"


class SheetReader:
    """Reads some of a sheet's columns. What the sheet's format leaves open is guessed first, once.

    What neither the user nor this file settles about its times is read as in the `trained` log.
    """

    def __init__(
        self,
        sheet: Sheet,
        columns: Mapping[str, Column],
        ids: Collection[str | None] = (),
        time: str | None = None,
        trained: Format | None = None,
    ) -> None:
        self._sheet, self._columns, self._time = sheet, dict(columns), time
        self.format = guess_notation(sheet, columns, time)
        self._sql = {name: cells.feature(sheet, self.format, name, column) for name, column in columns.items()}
        settled = dict[str, object]()
        for each in filter(None, (trained, sheet.csv, self.format)):
            settled |= each.model_dump(include={"day_first", "time_unit"}, exclude_none=True)
        self._notation = sheet.csv.model_copy(update=settled)
        for name in columns.keys() & ids:
            cells.check_identifier(sheet, self.format, name)
        if time and not self._notation.time_unit:
            fix = "or set data.csv.time_unit if these are seconds"
            self._refuse_numbers(time, cells.SERIAL_DATES, f"{_SERIAL_DATE}, {fix}")
        for name in (name for name, column in columns.items() if kind_of(column).raw_form == "time"):
            if sheet.csv.time_unit != "s":
                self._refuse_numbers(name, cells.SERIAL_DATES, _SERIAL_DATE)
                fix = "Export the column as dates, or set data.csv.time_format, such as '%Y%m%d'"
                self._refuse_numbers(name, f"BETWEEN 1 AND {SMALL_TIMES}", f"is too small to count from 1970. {fix}")

    def _refuse_numbers(self, name: str, condition: str, problem: str) -> None:
        """Raises if every number but 0 in a column of times meets an SQL condition."""
        number = f"nullif({cells.time_as_number(self._sheet, self.format, name)}, 0)"
        if not self._sheet.csv.time_format and self._sheet.ask(f"bool_and({number} {condition})")[0]:
            self._sheet.refuse(name, f"{number} {condition}", problem)

    def batches(self) -> Iterator[range]:
        """The sheet's, or shorter ones if vectors would make those too large."""
        vectors = [name for name, column in self._columns.items() if kind_of(column).is_vector]
        if not vectors:
            return self._sheet.batches()
        sizes = self._sheet.ask(*(f"max(len({self._sql[name]}))" for name in vectors))  # in numbers or characters
        return self._sheet.batches(max(_BATCH_SIZE // max(sum(filter(None, sizes)), 1), 1))

    def read(self, rows: Rows, filled: str | None = None) -> tuple[dict[str, pa.Array], Columns]:
        """The raw values at `rows`, and their columns. The id column `filled` may have no gaps."""
        values, columns = {}, Columns()
        for name, column in self._columns.items():
            kind = kind_of(column)
            values[name] = _narrowed(self._sheet.fetch(self._sql[name], rows), kind.raw_form)
            if kind.raw_form == "time":
                values[name] = self._timestamps(name, values[name], rows, kind.advice)
            columns[name] = self._parsed(name, values[name], rows, partial(to_column, column=column), kind.advice)
            if kind.is_vector and (length := columns[name].shape[1]) > 1:  # which the later batches must have too
                self._columns[name] = column.model_copy(update={"length": length})
        if filled and (gaps := is_missing(columns[filled])).any():
            problem = "the id is empty. Fill it in, or remove the row"
            raise self._sheet.error(filled, problem, rows[int(gaps.argmax())])
        return values, columns

    def _timestamps(self, name: str, values: pa.Array, rows: Rows, advice: str) -> pa.Array:
        """The size of a number tells its unit, as it does in a request."""
        if cells.is_typed_time(self._sheet, name):
            return values
        parse = partial(seconds, notation=self._notation.model_copy(update={"time_unit": None}))
        moments = self._parsed(name, values, rows, parse, advice)
        return pa.array(np.rint(moments * 1e6), from_pandas=True).cast(pa.int64(), safe=False).cast(pa.timestamp("us"))

    def _label_cells(self, name: str, rows: Rows) -> pa.Array:
        cell = self._sheet.require(name) + ("" if self._sheet.is_typed_number(name) else "::VARCHAR")
        return self._sheet.fetch(cell, rows)

    def unlabelled(self, name: str, rows: Rows) -> Array:
        return is_empty(self._label_cells(name, rows))

    def labels(self, name: str | None, rows: Rows, negatives: set[bool], unshown: Array | None = None) -> Array:
        """`negatives` gathers whether the log's non-clicks are written as -1, since that may mean more beside a 0.

        The rows in the mask `unshown` need no label, and get false.
        """
        if not name:
            return np.ones(len(rows), bool)
        if unshown is not None and unshown.any():
            labels = np.zeros(len(rows), bool)
            labels[~unshown] = self.labels(name, np.asarray(rows)[~unshown], negatives)
            return labels
        values = self._label_cells(name, rows)
        advice = f"{_LABEL_ADVICE}. {_UNSHOWN_ADVICE}" if values.null_count else _LABEL_ADVICE
        labels = self._parsed(name, values, rows, parse_labels, advice)
        for value in values.filter(~labels).unique().to_pylist():
            negatives.add("-" in str(value))
            if len(negatives) > 1:
                problem = f"the log has both 0 and -1, so -1 may be no plain non-click. {_LABEL_ADVICE}"
                raise self._sheet.error(name, problem, rows[values.index(value).as_py()])
        return labels

    def outcome(self, data: Data, name: str, rows: Rows) -> Array:
        """The column of one of `data.outcomes`."""
        if name == data.position and not self._sheet.matches(name):
            return np.full((len(rows), 1), np.nan, np.float32)
        if is_amount(data, name):
            values, advice = self.numbers(name, rows), "Mend it, or remove such rows"
        else:
            values = self._label_cells(name, rows)
            advice = "If the label is an amount, such as a watch time, give it `kind: number` under data.objectives"
        return self._parsed(name, values, rows, partial(parse_outcome, data, name), advice)

    def scores(self, name: str, rows: Rows) -> Array:
        """float32 [n]: the ranker's scores, with NaN where the log has none."""
        if not self._sheet.matches(name):
            return np.full(len(rows), np.nan, np.float32)
        advice = "train.teacher_column needs your ranker's score, or nothing"
        return self._parsed(name, self.numbers(name, rows), rows, parse_amounts, advice)[:, 0]

    def numbers(self, name: str, rows: Rows) -> pa.Array:
        """The values of a column of numbers that is no feature."""
        if name not in self._sql:
            self._sql[name] = cells.feature(self._sheet, guess_notation(self._sheet, {name: NUMBER}), name, NUMBER)
        return _narrowed(self._sheet.fetch(self._sql[name], rows), "number")

    def times(self, rows: Rows) -> Array | None:
        if not self._time:
            return None
        values = self._sheet.fetch(cells.time(self._sheet, self.format, self._time), rows)
        return self._parsed(self._time, values, rows, partial(parse_times, csv=self._notation), _TIME_ADVICE)

    def _parsed(
        self, name: str, values: pa.Array, rows: Rows, parse: Callable[[pa.Array], Array], advice: str
    ) -> Array:
        try:
            return parse(values)
        except BadValue as error:
            raise self._sheet.error(name, f"{error}. {advice}", rows[error.position]) from error


def _narrowed(values: pa.Array, form: str) -> pa.Array:
    """Text as numbers, which are far quicker to encode, if every value keeps its meaning."""
    if pa.types.is_string(values.type) and form in ("code", "number"):
        with suppress(pa.ArrowInvalid):
            numbers = values.cast(pa.int64() if form == "code" else pa.float64())
            if numbers.cast(pa.string()).equals(values) if form == "code" else not pc.any(pc.is_inf(numbers)).as_py():
                return numbers
    return values


def requests_of(data: Data, keys: Columns, source: Source, rows: Array) -> Array | None:
    """The fact `request` of the rows that have these `keys`. Their numbers count from the source's first file."""
    if not data.request_id:
        return None
    ids, users = (keys.get(name or "", missing_column(CATEGORY, len(rows))) for name in (data.request_id, data.user_id))
    return request_keys(ids[:, 0], users[:, 0], mix(rows.astype(np.int64), salt(source.role)))


def log_batches(source: Source, spec: Spec, elsewhere: Collection[str], needs_teacher: bool) -> Iterator[Events]:
    """A log before any join. A file may lack a column that another has, or that is known `elsewhere`.

    A row that has the ranker's score and no label is a candidate that was not shown.
    """
    data, teacher, negatives, done = spec.data, spec.train.teacher_column, set[bool](), 0
    columns = spec.columns() | ({data.request_id: CATEGORY} if data.request_id else {})
    needed = [name for name in columns if name not in elsewhere]
    if needs_teacher:
        needed += filter(None, (teacher, data.position))
    for sheet in source.sheets([*columns, *data.outcomes, *filter(None, (data.label, data.time, teacher))], needed):
        own = {name: column for name, column in columns.items() if name == data.item_id or sheet.matches(name)}
        ids = (data.user_id, data.item_id, data.request_id)
        reader = SheetReader(sheet, own, ids, data.time, data.formats.get("train"))
        for rows in reader.batches():
            scores = unshown = None
            if teacher and data.label:
                scores = reader.scores(teacher, rows)
                unshown = reader.unlabelled(data.label, rows) & ~np.isnan(scores)
            labels, times = reader.labels(data.label, rows, negatives, unshown), reader.times(rows)
            values, keys = reader.read(rows, data.item_id)
            requests, done = requests_of(data, keys, source, done + np.arange(len(rows))), done + len(rows)
            keys.pop(data.request_id or "", None)
            keys |= {name: reader.outcome(data, name, rows) for name in data.outcomes}
            views = None if unshown is None else ~unshown
            yield Events.of(keys, labels, pa.table(values), time=times, request=requests, teacher=scores, view=views)
