"""A look at every column of a file, before there is a spec."""

from dataclasses import dataclass, field

import numpy as np

from coldrank.errors import DataError, shown
from coldrank.features.values import MAX_TEXT, Array, is_missing
from coldrank.kinds import recognised
from coldrank.spec import Column, Data, Format
from coldrank_training.data import cells
from coldrank_training.data.files import Source
from coldrank_training.data.kinds import CATEGORY, LIST, NUMBER, Guess, by_spelling, integer_kind
from coldrank_training.data.notation import guess_notation
from coldrank_training.data.reading import SheetReader
from coldrank_training.data.sheet import Sheet

_DATE_AND_CLOCK = r"\d{1,4}[-./]\d\d?[-./]\d{1,4}[ T]\d\d?:\d\d.*"
_RECOGNISED_ROWS = 10_000
_NESTED_JSON = r'\{".*\}|\[ ?(\{".*\}|\[.*\]) ?\]'
_VECTOR = r"\[ ?-?\d+\.\d*[1-9][-+\d.e, ]*\]"


@dataclass
class Profiled:
    name: str
    guess: Guess
    values: Array  # a column, of the kind that its spelling suggested
    is_time: bool = False
    codes: Array = field(init=False)  # int [n]: each row's rank among the distinct values, missing being one of them
    counts: Array = field(init=False)  # the rows of each code

    def __post_init__(self) -> None:
        flat, axis = (self.values[:, 0], None) if self.values.shape[1] == 1 else (self.values, 0)
        _, self.codes, self.counts = np.unique(flat, return_inverse=True, return_counts=True, axis=axis)

    @property
    def kind(self) -> str:
        return self.guess.column.kind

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


@dataclass
class Profile:
    """The first batch of a source's first file."""

    columns: dict[str, Profiled]  # without the columns that play a role
    unusable: dict[str, str]  # with the reason
    ids: dict[str, Profiled]
    labels: Array | None
    times: Array | None
    is_whole: bool
    format: Format  # what was guessed about it


def profile(source: Source, data: Data) -> Profile:
    sheets = source.sheets()
    sheet = next((sheet for sheet in sheets if sheet.rows), None)
    if sheet is None:
        raise DataError(f"{source}: has no rows")
    rows = next(sheet.batches())
    id_names = [name for name in (data.user_id, data.item_id) if name] if source.is_log else [source.key]
    reader = SheetReader(sheet, dict.fromkeys(id_names, CATEGORY), id_names, data.time if source.is_log else None)
    ids = {name: Profiled(name, Guess(CATEGORY), values) for name, values in reader.read(rows)[1].items()}
    labels = reader.labels(data.label, rows).astype(np.float32) if source.is_log else None
    roles = {i for name in (data.user_id, data.item_id, data.label, data.time) if name for i in sheet.matches(name)}
    found = Profile(
        {}, {}, ids, labels, reader.times(rows), len(rows) == sheet.rows and len(source.files()) == 1, Format()
    )
    ignored = {i: name for name in data.ignore for i in sheet.matches(name)}
    for position, name in enumerate(sheet.names):
        if position in ignored:
            found.unusable[ignored[position]] = "you asked with --ignore"
        elif position not in roles:
            if kind := _added_kind(sheet, name):
                found.columns[name] = Profiled(name, Guess(kind), SheetReader(sheet, {name: kind}).read(rows)[1][name])
            elif problem := _problem(sheet, name):
                found.unusable[name] = problem
            else:
                found.columns[name] = _profiled(sheet, name, rows)
    if len(source.files()) == 1:
        columns = {name: each.guess.column for name, each in (found.ids | found.columns).items()}
        found.format = _guessed(sheet, columns, data.time if source.is_log else None)
    sheets.close()
    return found


def _guessed(sheet: Sheet, columns: dict[str, Column], time: str | None) -> Format:
    """The settings that the user did not give. A column of integers may yet become a category, so it is `numeric`."""
    found = guess_notation(sheet, columns, time)
    numbers = [name for name, column in columns.items() if column == NUMBER and not sheet.is_typed_number(name)]
    delimiter = None if sheet.csv.delimiter else found.delimiter
    changes = {"numeric": (*(found.numeric or ()), *numbers), "delimiter": delimiter, "skip": found.skip or None}
    return found.model_copy(update=changes)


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


def _profiled(sheet: Sheet, name: str, rows: range) -> Profiled:
    guess = by_spelling(sheet, name)
    is_time = guess == Guess(CATEGORY) and sheet.every_value(name, _DATE_AND_CLOCK)
    if is_time:
        example = shown(sheet.survey(name, "min(v)")[0])
        guess = Guess(CATEGORY, f"times, read as names: a request must spell them like {example}")
    return Profiled(name, guess, SheetReader(sheet, {name: guess.column}).read(rows)[1][name], is_time)
