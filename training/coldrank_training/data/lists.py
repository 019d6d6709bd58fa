"""Guessing what sets a list's values apart, and what pads it."""

import re
from collections import Counter
from itertools import groupby

from coldrank.features.values import key_of, split_list
from coldrank_training.data.notation import Digits
from coldrank_training.data.sheet import Sheet

_MOST_MARKS = 8  # that are tried, the commonest first


def separator(sheet: Sheet, name: str, digits: Digits) -> str | None:
    """A character other than `|` separates only if the parts recur, and are no pieces of a range, number or date."""
    if digits.integers == digits.values:
        return None
    if sheet.any_value(name, r".*\|.*"):
        return "|"
    is_decimal = sheet.format.delimiter == ";" or sheet.csv.decimal or digits.by_point == digits.values
    if digits.are_numbers and is_decimal:
        return None
    texts = sheet.some_texts(name)
    if digits.are_numbers and any(re.fullmatch(r".*,0\d*|-.*", text) for text in texts):
        return None
    for mark in ",;":
        firsts, others = _firsts_and_others(_parts(texts, mark))
        in_brackets = any(re.search(rf"[\[(][^\])]*{mark}", text) for text in texts)
        if others and not in_brackets and len(firsts & others) >= (0.8 if digits.are_numbers else 0.3) * len(others):
            return mark
    marks = Counter(mark for text in texts for mark in sorted(set(text)) if not mark.isalnum())
    found = (mark for mark, _ in marks.most_common(_MOST_MARKS) if _joins_recurring_parts(texts, mark))
    return None if digits.are_numbers else next(found, None)


def _parts(texts: list[str], mark: str) -> list[list[str]]:
    """Without long runs of one value, which may be padding."""
    runs = ([list(run) for _, run in groupby(filter(None, map(str.strip, text.split(mark))))] for text in texts)
    return [[part for run in each if len(run) < 4 for part in run] or [""] for each in runs]


def _firsts_and_others(lists: list[list[str]]) -> tuple[set[str], set[str]]:
    return {parts[0] for parts in lists}, {part for parts in lists for part in parts[1:]}


def _joins_recurring_parts(texts: list[str], mark: str) -> bool:
    """Unlike the words of names and titles, most of a list's values recur, and in any position."""
    lists = _parts(texts, mark)
    firsts, others = _firsts_and_others(lists)
    uses = Counter(part for parts in lists for part in set(parts))
    recur = sum(count > 1 for count in uses.values()) >= 0.6 * len(uses)
    # Dates, clocks, ranges and versions are digits with a fixed number of marks, or with points.
    is_fixed = mark == "." or len({len(parts) for parts in lists} - {1}) == 1
    is_one_value = mark in "./:-" and all(map(str.isdigit, uses)) and is_fixed
    return recur and len(firsts & others) >= max(0.5 * len(firsts), 2) and not is_one_value


def padding(sheet: Sheet, name: str, separator: str) -> int | str | None:
    """The value that fills lists up to one length: it repeats, and only ever at their start or only at their end."""
    try:
        lists = [[str(part).strip() for part in split_list(text, separator)] for text in sheet.some_texts(name, 2000)]
    except ValueError:  # the reader says what is wrong with such a list, and where
        return None
    lists = [parts for parts in lists if len(parts) > 1]
    if not lists or max(Counter(map(len, lists)).values()) < 0.9 * len(lists):
        return None
    runs = Counter(parts[end] for parts in lists for end, inner in ((0, 1), (-1, -2)) if parts[end] == parts[inner])
    for value, count in runs.most_common(1):
        shapes = ["".join("x" if part == value else "." for part in parts) for parts in lists]
        at_one_end = max(sum("x" not in strip(shape, "x") for shape in shapes) for strip in (str.lstrip, str.rstrip))
        if at_one_end >= 0.98 * len(lists) and count >= 0.05 * len(lists) and value not in ("", "None"):
            return key if abs(key := key_of(value[:64])) < 2**53 else value[:64]
    return None
