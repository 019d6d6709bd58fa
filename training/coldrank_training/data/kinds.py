"""Guessing whether a column is a category, a number or a list."""

import re
from dataclasses import dataclass

import numpy as np

from coldrank.errors import shown
from coldrank.features.values import Array
from coldrank.spec import Column
from coldrank_training.data import cells, lists
from coldrank_training.data.database import among, fits
from coldrank_training.data.notation import Digits
from coldrank_training.data.sheet import INTEGER_TYPES, Sheet

CATEGORY, NUMBER, LIST = Column(kind="category"), Column(kind="number"), Column(kind="list")
TIME = Column(kind="time")
FEW = 32  # up to this many integers, an embedding for each loses nothing
_AMOUNT = r"[-+(\x{2212}]?[$€£¥]? ?-?[\d.,]*\d( ?[%$€£¥]| \pL{1,3})?[-)]?"
_ERROR = re.compile(r"#[A-Z/0]+[!?]|#+|[+-]?(?i:inf|infinity)|-?∞|[$€£¥]")
_MOST_STRAYS = 10
NAMED_AS_ID = re.compile(r"(?:^|[\W_])(?i:id|code)$|[a-z](?:Id|ID)$")


@dataclass(frozen=True)
class Guess:
    column: Column
    note: str = ""  # what the user should know about the choice


CODES = Guess(CATEGORY, "integers, read as codes; if they are amounts, make the kind `number` in the spec")


def by_spelling(sheet: Sheet, name: str) -> Guess:
    """The kind that the values' type or text suggests. Integers count as numbers until `integer_kind` sees them."""
    if cells.is_array(sheet, name):
        return _list(sheet, name)
    if sheet.is_typed_number(name):
        largest = sheet.ask(f"max(abs({sheet.require(name)}::DOUBLE))")[0] or 0
        is_code = sheet.type_of(name) in INTEGER_TYPES and largest > 2**53
        return Guess(CATEGORY, "integers too long to be amounts") if is_code else Guess(NUMBER)
    digits = Digits.of(sheet, name)
    if not digits.are_numbers and Digits.of(sheet, name, as_amounts=True).are_numbers:
        return Guess(NUMBER, "read without the sign of its currency, which a request must leave out")
    if separator := lists.separator(sheet, name, digits):
        return _list(sheet, name, separator)
    if digits.are_numbers:
        if sheet.any_value(name, r"0\d+|\d{17,}"):
            return Guess(CATEGORY, "digits with leading zeros, or too many to be an amount")
        return Guess(NUMBER, "read with a decimal comma" if digits.by_comma > digits.by_point else "")
    amounts = sheet.survey(name, f"avg({fits('v', _AMOUNT)}::INTEGER)")[0] or 0
    if amounts >= 0.6 and not sheet.any_value(name, r"0\d+"):
        odd = sheet.survey(name, f"coalesce(min(v) FILTER (NOT {fits('v', '[-+]?[0-9]+([.,][0-9]+)?')}), min(v))")[0]
        fix = "for a number, mend such values or list them in data.csv.missing"
        return Guess(CATEGORY, f"looks like numbers, but holds {shown(odd)}; {fix}")
    return Guess(CATEGORY)


def _list(sheet: Sheet, name: str, separator: str = "|") -> Guess:
    filler = lists.padding(sheet, name, separator)
    options = ({} if separator == "|" else {"separator": separator}) | ({} if filler is None else {"padding": filler})
    notes = [f"split at {separator!r}"] * (separator not in "|,;") + [f"padded with {filler!r}"] * (filler is not None)
    return Guess(Column.model_validate({"kind": "list", **options}), ", ".join(notes))


def strays(sheet: Sheet, name: str) -> list[str]:
    """The texts that stand for no value in a column of numbers: errors of arithmetic, or a few rare words."""
    if sheet.type_of(name) != "VARCHAR":
        return []
    digits = Digits.of(sheet, name, as_amounts=True)
    numbers = max(digits.by_point, digits.by_comma)
    if not numbers or not 0 < digits.values - numbers <= _MOST_STRAYS or sheet.any_value(name, r"0\d+"):
        return []
    tests = [cells.says_none("v"), *(fits(cells.without_currency("v"), cells.number_pattern(mark)) for mark in ".,")]
    found: list[str] = sheet.survey(name, f"list(v ORDER BY v) FILTER (NOT ({' OR '.join(tests)}))")[0] or []
    if words := [text for text in found if not _ERROR.fullmatch(text)]:
        share = sheet.ask(f"avg({among(sheet.text(name), words)}::INTEGER)")[0]
        are_amounts = numbers > FEW or (numbers > digits.integers and numbers >= 5 * len(words))
        if share > 0.05 or not are_amounts or any(re.search(r"\d[ ,;|]+\d", word) for word in words):
            return []
    return found


def integer_kind(name: str, values: Array) -> Guess:
    """Whether the float64 `values` of a number column, one per user, item or event, are amounts or codes.

    Neighbouring amounts are about as common as each other, or pile up on round figures. Codes do neither.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if not len(distinct) or (distinct != np.round(distinct)).any() or np.abs(distinct).max() > 2**53:
        return Guess(NUMBER)
    if NAMED_AS_ID.search(name):
        return Guess(CATEGORY, "integers named as an id")
    if len(distinct) <= FEW:
        is_code = not _tails_off(distinct, counts) and counts.sum() >= 2 * len(distinct)
    else:
        on_round_figures = counts[(distinct % 10 == 0) | (distinct == 1)].sum() / counts.sum()
        is_code = _roughness(counts) > 0.35 and on_round_figures < 0.5 and np.median(np.diff(distinct)) < 10
    return CODES if is_code else Guess(NUMBER)


def _tails_off(distinct: Array, counts: Array) -> bool:
    """Whether a few integers look like a count: most common near zero, then ever rarer."""
    peak = int(counts.argmax())
    tail = counts[peak:]
    steady = (np.diff(tail) <= 3 * np.sqrt(tail[:-1])).all()
    from_zero = distinct[0] in (0, 1) and (np.diff(distinct[:5]) == 1).all()
    return bool(len(tail) >= 5 and peak <= len(counts) / 3 and from_zero and steady and tail[-1] < 0.05 * tail[0])


def _roughness(counts: Array) -> float:
    """The share of well-filled neighbours whose counts differ by half or more, and beyond chance."""
    low, high = np.minimum(counts[:-1], counts[1:]), np.maximum(counts[:-1], counts[1:])
    filled = high >= 8
    jumps = filled & (high > 1.5 * low) & (high - low > 2.5 * np.sqrt(high + low))
    return float(jumps.sum() / max(filled.sum(), 20))
