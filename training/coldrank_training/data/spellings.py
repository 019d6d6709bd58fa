"""The way back from keys to the values that a client would send."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from coldrank.features.values import MISSING, Array, key_of, split_list
from coldrank.spec import Column

_VALUES_PER_COLUMN = 100_000
_HASHES_FROM = 2**32  # a smaller key is all but surely an integer


class Spellings:
    """Remembers the text behind each key: all of it for the id columns, the first values seen for the others.

    An integer is its own key, so a key that was not remembered still stands for its value exactly.
    """

    def __init__(self, ids: Collection[str | None]) -> None:
        self._ids = ids
        self._texts: dict[str, dict[int, str]] = defaultdict(dict)

    def note(self, name: str, column: Column, values: Array, keys: Array) -> None:
        texts = self._texts[name]
        if values.dtype.kind == "i" or (len(texts) >= _VALUES_PER_COLUMN and name not in self._ids):
            return
        distinct, first = np.unique(keys, return_index=True)
        rows = first // keys.shape[1]
        for key, value in zip(distinct.tolist(), values[rows].tolist(), strict=True):
            if abs(key) >= _HASHES_FROM and key != MISSING and key not in texts:
                parts = split_list(value, column.separator) if column.kind == "list" else (value,)
                text = next(str(part).strip() for part in parts if len(parts) == 1 or key_of(part) == key)
                if text.partition(".")[0] != str(key):
                    texts[key] = text

    def value(self, name: str, key: int) -> int | str:
        """Integers that a JSON client might round are text."""
        return self._texts[name].get(key, key if abs(key) <= 2**53 else str(key))

    def cell(self, name: str, column: Column, cell: list[Any]) -> Any:
        """One row of a column as JSON can hold it, or None where it is missing."""
        if column.kind == "number":
            return cell[0] if math.isfinite(cell[0]) else None
        values = [self.value(name, key) for key in cell if key != MISSING]
        return None if not values else values if column.kind == "list" else values[0]
