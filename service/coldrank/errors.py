"""Failures that a user can act on. The CLI prints them as one message; HTTP maps them to a status."""

import difflib
import reprlib
from collections.abc import Iterable

from pydantic import ValidationError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


class ColdrankError(Exception):
    """The message says where, what, and how to fix it."""

    status = 500


class SpecError(ColdrankError):
    """The spec or an option is wrong."""


class DataError(ColdrankError):
    """A log or side table cannot be used as it is."""


class StoreError(ColdrankError):
    """A run or bundle cannot be read or written."""


class ExportError(ColdrankError):
    """An exported model failed its checks."""


class DeviceError(ColdrankError):
    """The device that was asked for is not usable."""


class DeviceLostError(DeviceError):
    """The GPU has failed in a way that lasts until the process ends."""

    status = 503


class RequestError(ColdrankError):
    """A request is wrong at `field`."""

    status = 422

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field, self._problem = field, problem

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.field, self._problem)


class SlowClientError(ColdrankError):
    status = 408


class TooLargeError(ColdrankError):
    status = 413


class OverloadError(ColdrankError):
    status = 503


class TokenError(ColdrankError):
    status = 401


class WritesOffError(ColdrankError):
    status = 403


class BacklogError(ColdrankError):
    """Too much feedback is waiting to be learned."""

    status = 429


class StateError(ColdrankError):
    """The live state cannot be read or written just now."""

    status = 503


class DiskError(StateError):
    status = 507


def shown(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    text = _BRIEF.repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def suggest(name: str, known: Iterable[str]) -> str:
    """A clause that proposes the nearest known name, or nothing."""
    by_case = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name[:100].lower(), by_case, n=1)
    return f" (did you mean {by_case[near[0]]!r}?)" if near else ""


def problems(error: ValidationError) -> list[tuple[str, str]]:
    """Each (field, problem) of a pydantic error, in plain words."""
    found = []
    for entry in error.errors(include_url=False):
        problem = "unknown key" if entry["type"] == "extra_forbidden" else entry["msg"].removeprefix("Value error, ")
        if entry["type"] not in ("extra_forbidden", "missing", "value_error"):
            problem += f", got {shown(entry['input'])}"
        found.append((".".join(map(str, entry["loc"])), problem))
    return found


def explain(error: ValidationError) -> str:
    return "; ".join(f"{field}: {problem}" if field else problem for field, problem in problems(error))
