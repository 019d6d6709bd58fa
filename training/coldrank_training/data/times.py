"""SQL for a time column, however it is spelt, as microseconds since 1970. A time without a zone is taken as UTC."""

import duckdb

from coldrank.errors import SpecError, shown
from coldrank_training.data import cells
from coldrank_training.data.sheet import Sheet, fits, literal

_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z")
_MONTH_NAMES = ("%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y", "%A %B %d %Y")
_DAY_FIRST = ("%d %m %y", "%d %m %Y")
_MONTH_FIRST = ("%m %d %y", "%m %d %Y")
# The largest value in each unit, and its length in microseconds. 1e11 seconds reach the year 5138.
_UNITS = ((1e11, "1000000"), (1e14, "1000"), (1e17, "1"), (9e18, "0.001"))
_NO_TIME = "is no time. Every row needs one; for an unusual spelling set data.csv.time_format, such as '%d.%m.%Y %Hh%M'"


def microseconds(sheet: Sheet, name: str) -> str:
    value = _reading(sheet, name)
    try:
        sheet.refuse(name, f"{value} IS NULL", _NO_TIME)
    except duckdb.InvalidInputException as error:
        raise SpecError(f"data.csv.time_format: {shown(sheet.csv.time_format)} is no strptime pattern") from error
    return value


def _reading(sheet: Sheet, name: str) -> str:
    if sheet.type_of(name).startswith(("TIMESTAMP", "DATE")):
        return f"epoch_us({sheet.require(name)})"
    text = sheet.text(name)
    if sheet.csv.time_format:
        return f"epoch_us(try_strptime({text}, {literal(sheet.csv.time_format)}))"
    digits = cells.Digits.of(sheet, name)
    if 2 * digits.numbers > digits.values:
        return _epoch(sheet, name)
    year_first = fits(text, r"\d{4}\D.*")
    iso = f"CASE WHEN {year_first} THEN epoch_us(try_cast({text} AS TIMESTAMPTZ)) END"
    if not _unread(sheet, iso):
        return iso
    plain = f"coalesce({iso}, CASE WHEN {year_first} THEN {_parsed(text, ('%Y %m %d',))} END)"
    day, month = (f"coalesce({plain}, {_parsed(text, order + _MONTH_NAMES)})" for order in (_DAY_FIRST, _MONTH_FIRST))
    if sheet.csv.day_first is not None:
        return day if sheet.csv.day_first else month
    by_day, by_month = _unread(sheet, day), _unread(sheet, month)
    if by_day == by_month:
        problem = "may have the day or the month first. Set data.csv.day_first to true or false"
        sheet.refuse(name, f"{day} <> {month}", problem)
    return day if by_day <= by_month else month


def _epoch(sheet: Sheet, name: str) -> str:
    is_whole = sheet.type_of(name) in cells.INTEGER_TYPES
    value = f"try_cast({sheet.require(name) if is_whole else cells.number(sheet, name)} AS DECIMAL(30, 6))"
    largest = sheet.ask(f"max(abs({value}))")[0] or 0
    return next((f"({value} * {unit})::BIGINT" for limit, unit in _UNITS if largest < limit), "NULL")


def _unread(sheet: Sheet, value: str) -> int:
    return int(sheet.ask(f"count(*) - count({value})")[0])


def _parsed(text: str, dates: tuple[str, ...]) -> str:
    """The text by the first pattern that fits, once the parts of its date are set apart by spaces alone."""
    spaced = rf"regexp_replace(replace({text}, ',', ''), '^(\w+)[./-](\w+)[./-](\w+)', '\1 \2 \3')"
    patterns = ", ".join(literal(date + clock) for date in dates for clock in _CLOCKS)
    return f"epoch_us(try_strptime({spaced}, [{patterns}]))"
