"""The one parser of times, for files, requests and feedback. A time becomes microseconds since 1970."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.errors import shown
from coldrank.kinds.columns import Array, BadValue

UNITS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}  # in microseconds
UNIT_LIMITS = (1e11, 1e14, 1e17)  # a number below the first counts seconds, and so on. 1e11 seconds reach the year 5138
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_ZONES = {"PST": "America/Los_Angeles", "CST": "America/Chicago", "JST": "Asia/Tokyo", "IST": "Asia/Kolkata"}
_LONGEST = 100  # characters
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_WRITTEN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]* )?(\d+|[a-z]+)[ ./-](\d+|[a-z]+)[ ./-](\d+)"
    r"(?:[ t](\d+):(\d+)(?::(\d+)(\.\d+)?)? ?(am|pm)? ?(?:z|utc|gmt|(?:utc|gmt)?([+-][\d:]+)|([a-z][\w/+-]+))?)?",
    re.ASCII | re.IGNORECASE,
)


class Notation(Protocol):
    """How times are written. `spec.Csv` is one, and explains these fields."""

    @property
    def day_first(self) -> bool | None: ...
    @property
    def time_format(self) -> str | None: ...
    @property
    def time_unit(self) -> str | None: ...


def parse_times(values: pa.Array | pa.ChunkedArray, csv: Notation | None) -> Array:
    """int64 [n], from timestamps, numbers or text. A time without a zone is UTC. Raises `BadValue`.

    Without a notation, only the spellings that leave no doubt are read.
    """
    with suppress(ValueError, pa.ArrowNotImplementedError):
        return _all_at_once(values, csv)
    distinct = pc.unique(values)
    places, times = np.asarray(pc.index_in(values, distinct)), []
    for place, value in enumerate(distinct.to_pylist()):
        try:
            times.append(microseconds(value, csv))
        except (ValueError, OverflowError) as error:
            raise BadValue(str(error), int((places == place).argmax())) from error
    return np.asarray(np.array(times, np.int64)[places])


def _all_at_once(values: pa.Array | pa.ChunkedArray, csv: Notation | None) -> Array:
    """Raises `ValueError` unless all the values are timestamps, all are numbers, or all are ISO 8601 text."""
    if values.null_count or pa.types.is_boolean(values.type):
        raise ValueError("not every value is a time")
    if not pa.types.is_temporal(values.type):
        if csv and csv.time_format:
            raise ValueError("the values follow a pattern of their own")
        with suppress(pa.ArrowInvalid):
            return _from_numbers(np.asarray(values.cast(pa.float64(), safe=False)), csv)
    with suppress(pa.ArrowInvalid):
        return np.asarray(values.cast(pa.timestamp("us"), safe=False).cast(pa.int64()))
    return np.asarray(values.cast(pa.timestamp("us", "UTC")).cast(pa.int64()))


def _from_numbers(numbers: Array, csv: Notation | None) -> Array:
    """Unless `csv.time_unit` gives the unit, each number's size does."""
    by_size = np.array(list(UNITS.values()))[np.searchsorted(UNIT_LIMITS, np.abs(numbers), "right")]
    times = np.rint(numbers * (UNITS[csv.time_unit] if csv and csv.time_unit else by_size))
    if not (np.maximum(np.abs(times), np.abs(numbers)) < 9e18).all():
        raise ValueError("the number is too large to be a time")
    return np.asarray(times, np.int64)


def microseconds(value: Any, csv: Notation | None) -> int:
    """One value, as `parse_times` reads it. Raises `ValueError`."""
    text = "" if value is None else str(value).strip()
    if time_format := csv and csv.time_format:
        with suppress(ValueError, re.error):
            pattern = time_format.replace("%-", "%").replace("%g", "%f").replace("%T", "%H:%M:%S")
            return _since_epoch(datetime.strptime(text, pattern))
    if len(text) <= _LONGEST:
        if _NUMBER.fullmatch(text) and (not time_format or float(text) >= 1e9):
            return int(_from_numbers(np.array([float(text)]), csv)[0])
        with suppress(ValueError):
            return _since_epoch(datetime.fromisoformat(text))
        if moment := _written(text, csv):
            return _since_epoch(moment)
    problem = f"{shown(value) if text else 'an empty value'} is no time; expected ISO 8601, or a count since 1970"
    raise ValueError(problem + (f", or the pattern {time_format!r}" if time_format else ""))


def _written(text: str, csv: Notation | None) -> datetime | None:
    """The order of day and month is never inferred: events that settle it today would be refused on the first."""
    found = _WRITTEN.fullmatch(" ".join(text.replace(",", " ").split()))
    if not found:
        return None
    first, second, third, hour, minute, seconds, fraction, half, offset, zone = found.groups("")
    if first.isdigit() and len(first) == 4:
        year, month, day = first, second, third
    else:
        if first.isalpha() or second.isalpha():
            day_first = second.isalpha()
        elif csv and csv.day_first is not None:
            day_first = csv.day_first
        else:
            fix = "that needs data.csv.day_first" if csv else "write it like 2024-03-01"
            raise ValueError(f"{shown(text)} may have the day or the month first; {fix}")
        day, month = (first, second) if day_first else (second, first)
        year = third if len(third) != 2 else ("19" if third >= "69" else "20") + third
    month = str(_MONTHS.index(name) + 1) if (name := month[:3].lower()) in _MONTHS else month
    hour = str(int(hour) % 12 + 12 * (half.lower() == "pm")) if half else hour
    with suppress(ValueError, OSError, ZoneInfoNotFoundError):
        clock = f"{hour:0>2}:{minute:0>2}:{seconds:0>2}{fraction}{offset}"
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
        return moment.replace(tzinfo=ZoneInfo(_ZONES.get(zone, zone))) if zone else moment
    return None


def _since_epoch(moment: datetime) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // timedelta(microseconds=1)
