"""Users or items, by id."""

from dataclasses import dataclass

import numpy as np

from coldrank.features.index import KeyIndex
from coldrank.features.values import Array, Columns
from coldrank.kinds.columns import blank_of


@dataclass(frozen=True)
class Table:
    """Raw columns with one row per id. The id column itself is `index.keys`, not one of `columns`."""

    index: KeyIndex
    columns: Columns

    @classmethod
    def empty(cls) -> "Table":
        return cls(KeyIndex(np.empty(0, np.int64)), {})

    def __len__(self) -> int:
        return len(self.index)

    def read(self, name: str, rows: Array) -> Array:
        """A column at `rows`, missing where a row is -1."""
        column = self.columns[name]
        blank = blank_of(column)
        if not len(column):
            return np.full((len(rows), 1), blank, column.dtype)
        values = column.take(rows, axis=0)
        values[rows < 0] = blank
        return values
