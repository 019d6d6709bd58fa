"""Lengths of time, as a spec writes them: 45s, 30m, 3h, 1d or 2w."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from coldrank.errors import shown

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}  # in seconds
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdw])")
_LONGEST = 100 * 365 * UNITS["d"]


def seconds_of(duration: Any) -> float:
    """Raises `ValueError`."""
    if not isinstance(duration, str) or not (found := _DURATION.fullmatch(duration.strip())):
        raise ValueError(f"expected a number and one of the units s, m, h, d and w, such as 30m, got {shown(duration)}")
    seconds = float(found[1]) * UNITS[found[2]]
    if not 1 <= seconds <= _LONGEST:
        raise ValueError(f"expected a length of time between 1 second and 100 years, got {shown(duration)}")
    return seconds


def _checked(duration: Any) -> Any:
    seconds_of(duration)
    return duration


Duration = Annotated[str, BeforeValidator(_checked)]
