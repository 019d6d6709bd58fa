"""An event's time, in any spelling that the log's reader takes, as microseconds since 1970."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from coldrank.errors import shown
from coldrank.features.values import BadValue, to_column
from coldrank.spec import Column
from coldrank.spec.data import Csv

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = ((1e11, 1e6), (1e14, 1e3), (1e17, 1), (9e18, 1e-3))  # an epoch's largest value, and its microseconds
_NUMBER = Column(kind="number")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LONGEST = 100  # characters
_WRITTEN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* )?(\d+|[a-z]+)[ ./-](\d+|[a-z]+)[ ./-](\d+)"
    r"(?:[ t](\d+):(\d+)(?::(\d+)(\.\d+)?)? ?(am|pm)? ?(?:z|utc|gmt|([+-][\d:]+))?)?",
    re.ASCII,
)


def microseconds(value: Any, csv: Csv) -> int:
    """An epoch's size gives its unit, and a time without a zone is UTC. Raises `ValueError`."""
    if csv.time_format:
        with suppress(ValueError):
            return _since_epoch(datetime.strptime(str(value), csv.time_format))
    number = value
    if isinstance(value, str) and len(value) <= _LONGEST:
        try:
            number = float(to_column([value], _NUMBER)[0, 0])
        except BadValue:
            with suppress(ValueError):
                return _since_epoch(datetime.fromisoformat(value))
            if iso := _as_iso(value, csv.day_first):
                with suppress(ValueError):
                    return _since_epoch(datetime.fromisoformat(iso))
    for limit, unit in _UNITS if type(number) in (int, float) else ():
        if abs(number) < limit:
            return int(round(number * unit, 0))
    problem = f"expected an ISO 8601 time, or seconds or milliseconds since 1970, got {shown(value)}"
    raise ValueError(problem + (f", which does not fit {csv.time_format!r} either" if csv.time_format else ""))


def _as_iso(text: str, day_first: bool | None) -> str | None:
    """The order of day and month is never inferred: events that settle it today would be refused on the first."""
    found = _WRITTEN.fullmatch(" ".join(text.lower().replace(",", " ").split()))
    if not found:
        return None
    first, second, third, hour, minute, seconds, fraction, half, zone = found.groups("")
    if first.isdigit() and len(first) == 4:
        year, month, day = first, second, third
    else:
        if first.isalpha() or second.isalpha():
            day_first = second.isalpha()
        elif day_first is None:
            raise ValueError(f"{shown(text)} needs data.csv.day_first in the model's spec; or send an ISO 8601 time")
        day, month = (first, second) if day_first else (second, first)
        year = third if len(third) != 2 else ("19" if third >= "69" else "20") + third
    month = str(_MONTHS.index(month[:3]) + 1) if month[:3] in _MONTHS else month
    hour = str(int(hour) % 12 + 12 * (half == "pm")) if half else hour
    return f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}:{minute:0>2}:{seconds:0>2}{fraction}{zone}"


def _since_epoch(moment: datetime) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // timedelta(microseconds=1)
