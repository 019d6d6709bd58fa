"""An immutable table that is cheap to change."""

from dataclasses import dataclass

import numpy as np

from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns, stack, with_width

_RATIO = 8  # of the sizes of neighbouring layers
_SMALL = 512


def merged(old: Table, new: Table) -> Table:
    """The new table says which columns there are."""
    kept = new.index.find(old.index.keys) < 0
    keys = np.concatenate([old.index.keys[kept], new.index.keys])
    return Table(KeyIndex(keys), {name: stack([old.columns[name][kept], rows]) for name, rows in new.columns.items()})


@dataclass(frozen=True, slots=True)
class Layers:
    """Tables, oldest and largest first, where a later row replaces an earlier one.

    A write copies only the small layers on top, and a reader keeps whatever version it started with.
    """

    tables: tuple[Table, ...] = ()

    def plus(self, table: Table) -> "Layers":
        if not len(table):
            return self
        below = list(self.tables)
        while below and len(below[-1]) <= max(_RATIO * len(table), _SMALL):
            table = merged(below.pop(), table)
        return Layers((*below, table))

    def holds(self, keys: Array) -> Array:
        held = np.zeros(keys.shape, bool)
        for table in self.tables:
            held |= table.index.find(keys) >= 0
        return held

    def over(self, keys: Array, base: Columns) -> Columns:
        """`base`, which has one row per key, with the rows that the layers hold in place of its own."""
        for table in self.tables:
            own = [name for name in base if name in table.columns]
            if not own:
                continue
            rows = table.index.find(keys)
            at = (rows >= 0).nonzero()[0]
            if len(at):
                rows = rows[at]
                base = base | {name: _replaced(base[name], at, table.columns[name].take(rows, axis=0)) for name in own}
        return base

    def whole(self) -> Table:
        return Layers(self.tables[1:]).onto(self.tables[0]) if self.tables else Table.empty()

    def onto(self, base: Table) -> Table:
        for table in self.tables:
            base = merged(base, table)
        return base


def _replaced(column: Array, at: Array, values: Array) -> Array:
    if len(at) == len(column):
        return values
    width = max(column.shape[1], values.shape[1])
    column = with_width(column, width).copy()
    column[at] = with_width(values, width)
    return column
