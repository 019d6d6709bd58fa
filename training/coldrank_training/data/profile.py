"""A look at every column of a file, before there is a spec."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coldrank.errors import shown
from coldrank.events.batch import Events
from coldrank.features.values import MAX_TEXT, Array, is_missing
from coldrank.kinds import ColumnKind, kind_of, recognised
from coldrank.spec import Column, Data, Format
from coldrank.spec.data import Mark
from coldrank_training.data import cells
from coldrank_training.data.files import Source
from coldrank_training.data.kinds import CATEGORY, LIST, NUMBER, Guess, by_spelling, integer_kind, strays
from coldrank_training.data.log import StoredLog
from coldrank_training.data.reading import SheetReader
from coldrank_training.data.sheet import Rows, Sheet
from coldrank_training.data.split import CUTS, split_numbers
from coldrank_training.data.union import one_sheet

_DATE_AND_CLOCK = r"\d{1,4}[-./]\d\d?[-./]\d{1,4}[ T]\d\d?:\d\d.*"
_MOST_ROWS, _RUN = 250_000, 100
_RECOGNISED_ROWS = 10_000
_NESTED_JSON = r'\{".*\}|\[ ?(\{".*\}|\[.*\]) ?\]'
_VECTOR = r"\[ ?-?\d+\.\d*[1-9][-+\d.e, ]*\]"


@dataclass
class Profiled:
    name: str
    guess: Guess
    values: Array  # a column, of the kind that its spelling suggested
    is_time: bool = False
    is_numeric: bool = False  # whether it is numbers that are written as text
    decimal: Mark | None = None
    strays: list[str] = field(default_factory=list)  # texts that were read as no value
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
    ids: dict[str, Profiled]
    labels: Array | None
    times: Array | None
    is_short: bool  # whether the source is quickly read once more
    format: Format  # of its files, its ids and its time; each of `columns` has its own notation


def profile(source: Source, data: Data) -> Profile:
    with one_sheet(source) as (sheet, formats):
        id_names = [name for name in (data.user_id, data.item_id) if name] if source.is_log else [source.key]
        reader = SheetReader(sheet, dict.fromkeys(id_names, CATEGORY), id_names, data.time if source.is_log else None)
        rows = _spread(sheet, _without_test_rows(sheet, reader, data) if source.is_log else np.arange(sheet.rows))
        ids = {name: Profiled(name, Guess(CATEGORY), values) for name, values in reader.read(rows)[1].items()}
        labels = reader.labels(data.label, rows, set()).astype(np.float32) if source.is_log else None
        roles = {i for name in (data.user_id, data.item_id, data.label, data.time) if name for i in sheet.matches(name)}
        format = reader.format.model_copy(update=_shared_layout(formats, data))
        found = Profile({}, {}, ids, labels, reader.times(rows), sheet.rows <= _MOST_ROWS, format)
        ignored = {i: name for name in data.ignore for i in sheet.matches(name)}
        for position, name in enumerate(sheet.names):
            if position in ignored:
                found.unusable[ignored[position]] = "you asked with --ignore"
            elif position not in roles:
                kind = _added_kind(sheet, name)
                if not kind and (problem := _problem(sheet, name)):
                    found.unusable[name] = problem
                else:
                    found.columns[name] = _profiled(sheet, name, rows, kind)
    return found


def _without_test_rows(sheet: Sheet, reader: SheetReader, data: Data) -> Array:
    if data.valid or data.test:
        return np.arange(sheet.rows)
    negatives = set[bool]()
    log = StoredLog.of(
        Events.of({}, reader.labels(data.label, rows, negatives), time=reader.times(rows)) for rows in sheet.batches()
    )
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
    """A kind that recognises the column's values, other than the three that the rules here tell apart."""
    if len(sheet.matches(name)) > 1 or cells.is_nested(sheet, name):
        return None
    column = Column(kind=recognised(sheet.fetch(sheet.value(name), range(_RECOGNISED_ROWS))))
    return None if column in (CATEGORY, NUMBER, LIST) else column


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
        return "holds vectors, which no kind of feature reads"
    return None


def _profiled(sheet: Sheet, name: str, rows: Rows, kind: Column | None) -> Profiled:
    blanks = [] if kind else strays(sheet, name)
    sheet = sheet.with_missing(blanks)
    guess = Guess(kind) if kind else by_spelling(sheet, name)
    is_time = guess == Guess(CATEGORY) and sheet.every_value(name, _DATE_AND_CLOCK)
    if is_time:
        example = shown(sheet.survey(name, "min(v)")[0])
        guess = Guess(CATEGORY, f"times, read as names: a request must spell them like {example}")
    reader = SheetReader(sheet, {name: guess.column})
    is_numeric = bool(reader.format.numeric) or (guess.column == NUMBER and not sheet.is_typed_number(name))
    decimal = None if name in sheet.mixed_marks else reader.format.decimal.get(name)
    return Profiled(name, guess, reader.read(rows)[1][name], is_time, is_numeric, decimal, blanks)
