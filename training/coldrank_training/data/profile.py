"""A look at every column of a file, before there is a spec."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.values import MAX_TEXT, Array, is_missing
from coldrank.kinds import ColumnKind, kind_of, recognised
from coldrank.spec import Column, Data, Format, Objective
from coldrank.spec.data import Mark
from coldrank_training.data import cells
from coldrank_training.data.content import VECTOR, fingerprints, is_prose
from coldrank_training.data.files import Source
from coldrank_training.data.kinds import CATEGORY, LIST, NUMBER, TIME, Guess, by_spelling, integer_kind, strays
from coldrank_training.data.log import StoredLog
from coldrank_training.data.notation import SMALL_TIMES
from coldrank_training.data.objectives import guess_objectives
from coldrank_training.data.reading import SheetReader, requests_of
from coldrank_training.data.sheet import Rows, Sheet
from coldrank_training.data.split import CUTS, split_numbers
from coldrank_training.data.time_columns import looks_like_times
from coldrank_training.data.union import one_sheet

_MOST_ROWS, _RUN = 250_000, 100
_RECOGNISED_ROWS = 2000
_LEAST_OWN_TEXTS = 0.25  # distinct values per item. A column with fewer, such as a brand, is a category
_NESTED_JSON = r'\{".*\}|\[ ?(\{".*\}|\[.*\]) ?\]'
_VECTOR = r"\[ ?-?\d+\.\d*[1-9][-+\d.e, ]*\]"


@dataclass
class Profiled:
    name: str
    guess: Guess
    values: Array  # a column, of the kind that its spelling suggested
    is_time: bool = False  # also if the times could not be read
    is_numeric: bool = False  # whether it is numbers that are written as text
    decimal: Mark | None = None
    strays: list[str] = field(default_factory=list)  # texts that were read as no value
    is_prose: bool = False  # whether it is better read as text, if it describes the item or the context
    length: int = 0  # of a vector, whose `values` are only a fingerprint of each row
    codes: Array = field(init=False)  # int [n]: each row's rank among the distinct values, missing being one of them
    counts: Array = field(init=False)  # the rows of each code

    def __post_init__(self) -> None:
        flat, axis = (self.values[:, 0], None) if self.values.shape[1] == 1 else (self.values, 0)
        _, self.codes, self.counts = np.unique(flat, return_inverse=True, return_counts=True, axis=axis)

    @property
    def kind(self) -> ColumnKind:
        return kind_of(self.guess.column)

    @property
    def present(self) -> Array:
        return ~is_missing(self.values)

    @property
    def distinct(self) -> int:
        return len(self.counts) - int(not self.present.all())

    def settle(self, rows: Array | slice) -> None:
        """Tells integer codes from amounts, on rows where no user or item counts twice."""
        if self.guess == Guess(NUMBER):
            self.guess = integer_kind(self.name, self.values[rows, 0])
        if self.strays and self.guess.column == NUMBER:
            note = "; ".join(filter(None, (self.guess.note, "holds a few texts, which are read as no value")))
            self.guess = Guess(Column(kind="number", missing=tuple(self.strays)), note)


@dataclass
class Profile:
    """Some rows from all the files of a source, and never a test row.

    Only how values are written is judged on every row, since the spec has to read them all.
    """

    columns: dict[str, Profiled]  # without the columns that play a role
    unusable: dict[str, str]  # with the reason
    ids: dict[str, Profiled]  # the user's and the item's, by column. `values[:, 0]` has the keys
    labels: Array | None  # float32 [n] for a log; all 1 if it has no label
    times: Array | None  # int64 [n], in microseconds
    requests: Array | None  # int64 [n], as the fact `request`
    is_short: bool  # whether the source is quickly read once more
    format: Format  # of its files, its ids and its time; each of `columns` has its own notation
    objectives: dict[str, Objective] = field(default_factory=dict)  # what a log's further labels seem to be


def profile(source: Source, data: Data, teacher: str | None = None) -> Profile:
    """With the `teacher`'s column, rows without a label are candidates that were not shown, and are left out."""
    with one_sheet(source) as (sheet, formats):
        in_a_log = [name for name in (data.user_id, data.item_id, data.request_id) if name]
        id_names = in_a_log if source.is_log else [source.key]
        reader = SheetReader(sheet, dict.fromkeys(id_names, CATEGORY), id_names, data.time if source.is_log else None)
        rows = _without_test_rows(source, sheet, reader, data)
        if teacher and data.label and source.is_log:
            unshown = np.concatenate([reader.unlabelled(data.label, batch) for batch in sheet.batches()])
            if not len(rows := rows[~unshown[rows]]):
                raise sheet.error(data.label, "no training row has a label. Rows that were shown need a 1 or a 0")
        rows = _spread(sheet, rows)
        keys = reader.read(rows)[1]
        ids = {name: Profiled(name, Guess(CATEGORY), keys[name]) for name in keys if name != data.request_id}
        requests = requests_of(data, keys, source, rows) if source.is_log else None
        labels = reader.labels(data.label, rows, set()).astype(np.float32) if source.is_log else None
        roles = {
            i
            for name in (*in_a_log, *data.labels, data.position, data.time, teacher)
            if name
            for i in sheet.matches(name)
        }
        format = reader.format.model_copy(update=_shared_layout(formats, data))
        times = reader.times(rows)
        if times is not None and times.max() < SMALL_TIMES * 1e6 and not (format.time_unit or data.csv.time_unit):
            format = format.model_copy(update={"time_unit": "s"})  # or a later file's might pass for serial dates
        found = Profile({}, {}, ids, labels, times, requests, sheet.rows <= _MOST_ROWS, format)
        if labels is not None and source.role == "train":
            found.objectives = guess_objectives(sheet, reader, data, rows, labels)
            for name in filter(None, (data.position, teacher)):
                sheet.require(name)
        item = ids.get(data.item_id or "")
        ignored = {i: name for name in data.ignore for i in sheet.matches(name)}
        for position, name in enumerate(sheet.names):
            if position in ignored:
                found.unusable[ignored[position]] = "you asked with --ignore"
            elif position not in roles:
                kind = _added_kind(sheet, name)
                if not kind and (problem := _problem(sheet, name)):
                    found.unusable[name] = problem
                elif kind == VECTOR:
                    prints, length = fingerprints(sheet, name, rows)
                    found.columns[name] = Profiled(name, Guess(VECTOR, f"{length:,} numbers"), prints, length=length)
                else:
                    found.columns[name] = column = _profiled(sheet, name, rows, kind)
                    is_varied = column.distinct >= _LEAST_OWN_TEXTS * (item.distinct if item else 0)
                    column.is_prose = is_varied and not column.is_time and is_prose(sheet, name, column.guess.column)
    return found


def _without_test_rows(source: Source, sheet: Sheet, reader: SheetReader, data: Data) -> Array:
    if not source.is_log or data.valid or data.test:
        return np.arange(sheet.rows)

    def facts(rows: range) -> Events:
        requests = requests_of(data, reader.read(rows)[1], source, np.array(rows)) if data.request_id else None
        return Events.of({}, np.zeros(len(rows)), time=reader.times(rows), request=requests)

    log = StoredLog.of(map(facts, sheet.batches()))
    return np.flatnonzero(split_numbers(log, CUTS, str(sheet.file)) < len(CUTS))


def _spread(sheet: Sheet, rows: Array) -> Array:
    """About `_MOST_ROWS` of the rows, with some of every file. They come in runs, which keep requests together."""
    if len(rows) <= _MOST_ROWS:
        return rows
    starts = np.r_[np.arange(0, len(rows), len(rows) * _RUN / _MOST_ROWS), np.searchsorted(rows, list(sheet.starts))]
    return np.unique(rows.take(starts.astype(np.int64)[:, None] + np.arange(_RUN), mode="clip"))


def _shared_layout(formats: list[Format], data: Data) -> dict[str, Any]:
    """A setting stays open if the files differ in it, if the user gave it, or if there is nothing to skip."""
    found = {setting: {getattr(format, setting) for format in formats} for setting in ("delimiter", "escape", "skip")}
    shared = {setting: (values.pop() or None) if len(values) == 1 else None for setting, values in found.items()}
    return shared | ({"delimiter": None} if data.csv.delimiter else {})


def _added_kind(sheet: Sheet, name: str) -> Column | None:
    """A kind that recognises the column's values, other than those that the rules here tell apart."""
    if len(sheet.matches(name)) > 1 or cells.is_nested(sheet, name):
        return None
    column = Column(kind=recognised(sheet.first_values(name, _RECOGNISED_ROWS)))
    return None if column in (CATEGORY, NUMBER, LIST, TIME) else column


def _problem(sheet: Sheet, name: str) -> str | None:
    if len(sheet.matches(name)) > 1:
        return "several columns have this name"
    is_text = sheet.type_of(name) == "VARCHAR"
    if cells.is_nested(sheet, name) or (is_text and sheet.any_value(name, _NESTED_JSON)):
        return "holds nested values"
    if sheet.ask(f"max(strlen({sheet.require(name)}::VARCHAR)) > {MAX_TEXT}")[0] and not cells.is_array(sheet, name):
        return "holds long text"
    prints_vectors = is_text and cells.is_array(sheet, name) and sheet.any_value(name, _VECTOR)
    if prints_vectors or sheet.type_of(name).startswith(("FLOAT[", "DOUBLE[")):
        return "holds lists of decimals, which differ too much in length, or have too few fractions, to be vectors"
    return None


def _profiled(sheet: Sheet, name: str, rows: Rows, kind: Column | None) -> Profiled:
    doubt = ""
    if is_time := not kind and looks_like_times(sheet, name):
        try:
            return _times(sheet, name, rows)
        except DataError as error:
            doubt = "looks like times, but in" + str(error).partition(f"column {name!r},")[2]
    blanks = [] if kind else strays(sheet, name)
    sheet = sheet.with_missing(blanks)
    guess = Guess(kind) if kind else by_spelling(sheet, name)
    if doubt:
        guess = Guess(guess.column, doubt)
    reader = SheetReader(sheet, {name: guess.column})
    is_numeric = bool(reader.format.numeric) or (guess.column == NUMBER and not sheet.is_typed_number(name))
    decimal = None if name in sheet.mixed_marks else reader.format.decimal.get(name)
    return Profiled(name, guess, reader.read(rows)[1][name], is_time, is_numeric, decimal, blanks)


def _times(sheet: Sheet, name: str, rows: Rows) -> Profiled:
    """Raises `DataError` unless every row can be read."""
    reader = SheetReader(sheet, {name: TIME})
    values = np.concatenate([reader.read(batch)[1][name] for batch in sheet.batches()])
    return Profiled(name, Guess(TIME), values[rows], is_time=True, decimal=reader.format.decimal.get(name))
