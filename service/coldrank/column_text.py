"""A request's `items` as an object of columns, read by the core into arrays."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from coldrank.features.values import Array, BadValue, to_column
from coldrank.ids import Ids
from coldrank.kinds import kind_of
from coldrank.native.library import core, ffi, pointer
from coldrank.spec import Column, Spec

_MOST_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class ColumnText(Sequence[Any]):
    """A valid JSON list of plain values, which stays in the body until a Python object is asked for."""

    body: bytes
    start: int
    end: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, at: Any) -> Any:
        return self.values[at]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    @cached_property
    def values(self) -> list[Any]:
        return orjson.loads(self.body[self.start : self.end])  # type: ignore[no-any-return]

    def as_ids(self) -> Ids | None:
        """With the key of each value, a null's being `MISSING`. None if some value needs a closer look."""
        keys, spans = np.empty(self.size, np.int64), np.empty((self.size, 2), np.int32)
        problem = core.cr_read_keys(self.body, len(self.body), self.start, pointer(keys), pointer(spans), self.size)
        return None if problem else Ids(self.body, spans, keys)

    def as_numbers(self) -> Array | None:
        """float64 [n], with NaN for a null. None if some value needs a closer look."""
        numbers = np.empty(self.size, np.float64)
        problem = core.cr_read_numbers(self.body, len(self.body), self.start, pointer(numbers), self.size)
        return None if problem else numbers


def plain_columns(items: Any) -> list[ColumnText]:
    """Those of a request's `items`, in whichever form they are."""
    return [each for each in items.values() if isinstance(each, ColumnText)] if isinstance(items, dict) else []


def has_only_plain_candidates(items: Any, spec: Spec) -> bool:
    """Whether `items` is ids and candidate values that the core can read, so that a request takes foreseeable time."""
    return isinstance(items, dict) and all(
        isinstance(column, ColumnText) and (name == spec.data.item_id or name in spec.features.candidate)
        for name, column in items.items()
    )


class TextReader:
    """Reads some of a spec's numbers and categories from their text. `data.csv.missing` holds here as in the log."""

    def __init__(self, spec: Spec, columns: dict[str, Column]) -> None:
        self._kinds = {name: kind_of(column) for name, column in columns.items() if not kind_of(column).is_list}
        self._blanks = {name: _parsed(spec.data.csv.blanks(), columns[name]) for name in self._kinds}

    def __call__(self, name: str, text: ColumnText) -> Array | None:
        """[n, 1], or None to leave the column to the general parser."""
        if (kind := self._kinds.get(name)) is None:
            return None
        values = text.as_numbers() if kind.is_amount else ids.keys if (ids := text.as_ids()) else None
        if values is None:
            return None
        for blank in self._blanks[name]:
            values[values == blank] = kind.missing
        return values[:, None]


def _parsed(texts: Iterable[str], column: Column) -> list[float]:
    """Those of the texts that the column can hold, as its keys or numbers."""
    found = []
    for text in texts:
        with suppress(BadValue):
            found.append(to_column([text], column).item())
    return found


def scan_columns(body: bytes) -> tuple[list[tuple[bytes, ColumnText]], bytes] | None:
    """The plain columns of a request by name, and its body with an empty list for each, which has yet to be checked.

    None if the core is absent, or if `items` is no object with such a column.
    """
    if core is None:
        return None
    places = ffi.new("int32_t[]", 5 * _MOST_COLUMNS)
    columns, rest, done = [], [], 0
    for at in range(core.cr_scan_columns(body, len(body), places, _MOST_COLUMNS)):
        name_start, name_end, start, end, size = places[5 * at : 5 * at + 5]
        columns.append((body[name_start:name_end], ColumnText(body, start, end, size)))
        rest.append(body[done:start])
        done = end
    return (columns, b"[]".join([*rest, body[done:]])) if columns else None
