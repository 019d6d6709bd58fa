"""Guessing whether a column holds points in time, and whether they were known when the events happened."""

import re

from coldrank.features.values import Array
from coldrank_training.data import cells
from coldrank_training.data.database import fits
from coldrank_training.data.notation import Digits
from coldrank_training.data.sheet import Sheet

_CLOCK = r"[ T,]+\d\d?:\d\d.*"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*"
# Digits that are joined by points or dashes may be a version or a code, so they need a whole year or a clock.
_DATES = (
    r"\d{4}[-./]\d\d?[-./]\d\d?|\d\d?[-./]\d\d?[-./]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|(\pL+,? )?(\d\d?[-. ]+{_MONTH}|{_MONTH} \d\d?)[-., ]+\d{{2,4}}"
)
_WRITTEN = rf"({_DATES})({_CLOCK})?|\d\d?[-.]\d\d?[-.]\d\d{_CLOCK}"
_WORDS = "at|on|ts|dt|date|datetime|time|timestamp|epoch|unix|since|created|published|updated|registered|joined|seen"
_NAMED_AS_TIME = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])|(date|time|timestamp)$")
_NAMED_AS_ID = re.compile(r"(?<![a-z])(id|code)$")
_EPOCHS = [(3e8 * per_second, 4.2e9 * per_second) for per_second in (1, 1e3, 1e6, 1e9)]  # the years 1979 to 2103
_DAY = 86_400


def looks_like_times(sheet: Sheet, name: str) -> bool:
    """Typed times and written dates do. Numbers need a fitting name, and the size of an epoch or a serial date."""
    if cells.is_typed_time(sheet, name):
        return True
    number = "try_cast(v AS DOUBLE)"
    is_epoch = " OR ".join(f"{number} BETWEEN {low} AND {high}" for low, high in _EPOCHS)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    is_named = _NAMED_AS_TIME.search(words) and not _NAMED_AS_ID.search(words)
    if not is_named and sheet.type_of(name) != "VARCHAR":
        return False
    tests = (fits("v", _WRITTEN), is_epoch, f"{number} {cells.SERIAL_DATES}", f"NOT {cells.says_no_time('v')}")
    written, epochs, serials, values = sheet.survey(name, *(f"count(*) FILTER ({test})" for test in tests))
    if written:
        return bool(written + epochs + serials >= 0.8 * values)
    # One value may be a stand-in for none, such as 0.
    return bool(is_named and epochs and epochs >= values - 1) or bool(
        is_named and 0 < serials == values and "time" not in words and Digits.of(sheet, name).are_numbers
    )


def is_written_later(moments: Array, times: Array) -> bool:
    """Whether a column's `moments` lie after the `times` of their events, both in seconds, as a `last_seen` does.

    A few hours on some of the rows are no sign of that, since the two may be in different time zones.
    """
    ahead = (moments - times)[moments == moments]
    return bool(len(ahead) and ((ahead > 0).mean() > 0.5 or (ahead > _DAY).mean() > 0.05))
