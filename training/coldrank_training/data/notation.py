"""Guessing how a file writes its numbers and times, wherever its format leaves that open."""

from collections.abc import Mapping
from dataclasses import dataclass

from coldrank.kinds import kind_of
from coldrank.kinds.moments import UNIT_LIMITS, UNITS
from coldrank.spec import Column, Format
from coldrank.spec.data import Mark
from coldrank_training.data import cells
from coldrank_training.data.database import fits, literal
from coldrank_training.data.sheet import Sheet

_DAY_AND_MONTH = r"^(?:\pL+,? )?(\d\d?)[ ./-](\d\d?)[ ./-]\d"
SMALL_TIMES = 1e8  # smaller numbers are hardly seconds since 1970, which passed this in 1973
_LIKELY_SECONDS = "BETWEEN 6e8 AND 4e9"  # the years 1989 to 2096


@dataclass(frozen=True)
class Digits:
    """How many of a column's distinct values can be read as numbers, and in which way."""

    values: int
    integers: int  # in their shortest spelling
    by_point: int
    by_comma: int

    @classmethod
    def of(cls, sheet: Sheet, name: str, as_amounts: bool = False) -> "Digits":
        """Amounts may have the sign of a currency."""
        text = cells.without_currency("v") if as_amounts else "v"
        patterns = (r"0|-?[1-9]\d{0,17}", cells.number_pattern("."), cells.number_pattern(","))
        tests = (f"NOT {cells.says_none('v')}", *(fits(text, pattern) for pattern in patterns))
        return cls(*sheet.survey(name, *(f"count(*) FILTER ({test})" for test in tests)))

    @property
    def are_numbers(self) -> bool:
        return 0 < self.values == max(self.by_point, self.by_comma)


def guess_notation(sheet: Sheet, columns: Mapping[str, Column], time: str | None = None) -> Format:
    """The sheet's format, with all that it takes to read these columns and the time."""
    stated = sheet.format
    forms = {name: kind_of(column).raw_form for name, column in columns.items() if not sheet.is_typed_number(name)}
    codes, numeric = [name for name, form in forms.items() if form == "code"], stated.numeric
    if numeric is None:
        numeric = tuple(name for name in codes if Digits.of(sheet, name).are_numbers)
    numbers = [name for name, form in forms.items() if form == "number"]
    numbers += [name for name in codes if name in numeric and _commas_are_marks(sheet, name)]
    times = [*filter(None, [time]), *(name for name, form in forms.items() if form == "time")]
    times = [name for name in times if not sheet.csv.time_format and not cells.is_typed_time(sheet, name)]
    numbers += [name for name in times if sheet.type_of(name) == "VARCHAR" and _has_only_digits(sheet, name)]
    marks = {name: mark for name in numbers if name not in stated.decimal and (mark := _decimal_mark(sheet, name))}
    found = stated.model_copy(update={"numeric": numeric, "decimal": stated.decimal | marks})
    for name in times:
        found = _with_time(sheet, name, found, with_unit=name == time)
    return found


def _has(sheet: Sheet, name: str, pattern: str) -> bool:
    return bool(sheet.ask(f"bool_or(regexp_matches({sheet.text(name)}, {literal(pattern)}))")[0])


def _has_only_digits(sheet: Sheet, name: str) -> bool:
    return not _has(sheet, name, ":") and _has(sheet, name, r"\D") and Digits.of(sheet, name).are_numbers


def _commas_are_marks(sheet: Sheet, name: str) -> bool:
    """Whether a category's `7,0` or `1,234` is a number written by a spreadsheet, rather than a name like `39,68`."""
    if not sheet.format.delimiter or not _has(sheet, name, "[.,]"):
        return False
    digits = Digits.of(sheet, name)
    if sheet.format.delimiter == ";" or sheet.csv.decimal == "," or digits.by_point == digits.values:
        return True
    return sheet.every_value(name, "[^,]*(,00?)?")


def _decimal_mark(sheet: Sheet, name: str) -> Mark | None:
    """None for a column of plain digits."""
    if not _has(sheet, name, f"[.,{cells.GROUPING}{cells.CURRENCIES}]"):
        return None
    digits = Digits.of(sheet, name, as_amounts=True)
    if digits.by_point != digits.by_comma:
        return "." if digits.by_point > digits.by_comma else ","
    if not sheet.csv.decimal:
        doubtful = "[.,]" if sheet.format.delimiter == ";" else ","
        problem = "may be a decimal or a number in the thousands. Set data.csv.decimal to '.' or ','"
        sheet.refuse(
            name, fits(cells.without_currency(sheet.text(name)), rf"[+-]?[1-9]\d{{0,2}}{doubtful}\d{{3}}"), problem
        )
    return sheet.csv.decimal or "."


def _with_time(sheet: Sheet, name: str, format: Format, with_unit: bool) -> Format:
    found = dict[str, object]()
    if with_unit and format.time_unit is None and sheet.csv.time_unit is None:
        found["time_unit"] = _one_unit(sheet, f"abs({cells.time_as_number(sheet, format, name)})")
    if format.day_first is None and sheet.csv.day_first is None and not sheet.is_typed_number(name):
        found["day_first"] = _day_first(sheet, name)
    return format.model_copy(update=found)


def _day_first(sheet: Sheet, name: str) -> bool | None:
    """None if there are no such dates, or if each reads both ways."""
    if not _has(sheet, name, _DAY_AND_MONTH):
        return None
    parts = (f"regexp_extract({sheet.text(name)}, {literal(_DAY_AND_MONTH)}, {group})" for group in (1, 2))
    first, second = (f"try_cast({part} AS INTEGER)" for part in parts)
    days, months, differ = sheet.ask(
        f"count_if({first} > 12)", f"count_if({second} > 12)", f"bool_or({first} <> {second})"
    )
    return bool(days >= months) if days or months or not differ else None


def _one_unit(sheet: Sheet, number: str) -> str | None:
    """The unit of the largest time, if sizes would tell several units although they are no moments of our age.

    Milliseconds since the start of an experiment are such times: the early ones would pass for seconds.
    """
    aggregates = (
        f"avg(({number} * {length / 1e6} {_LIKELY_SECONDS})::INTEGER) FILTER ({number} BETWEEN {low} AND {high - 1})"
        for low, high, length in zip((0, *UNIT_LIMITS), (*UNIT_LIMITS, 9e18), UNITS.values(), strict=True)
    )
    likely = {unit: share for unit, share in zip(UNITS, sheet.ask(*aggregates), strict=True) if share is not None}
    return list(likely)[-1] if len(likely) > 1 and min(likely.values()) < 0.5 else None
