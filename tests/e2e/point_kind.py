"""A toy column kind, and `coldrank` with that kind registered: `python point_kind.py init ...`."""

import re
import runpy

import numpy as np
import pyarrow as pa

from coldrank.kinds import ColumnKind, Fitted, Tokens, register
from coldrank.kinds.base import OddValues
from coldrank.kinds.columns import convert_each, with_width

POINT = re.compile(r"POINT\((\S+) (\S+)\)")


class PointTokens(Tokens):
    """Per point: a row for a missing one, a row for any other, and a row for each axis, weighted by the place on it."""

    def __init__(self, fitted, first_row):
        count = len(fitted)
        self.rows, self.owners = 4 * count, [*range(count), *np.repeat(range(count), 2).tolist()]
        self.missing_rows = first_row + 2 * np.arange(count)
        self.axis_rows = first_row + 2 * count + np.arange(2 * count)
        self.reach = np.concatenate([each.scale for each in fitted])

    def encode(self, columns, ids, weights):
        places, count = np.hstack([with_width(column, 2) for column in columns]), len(columns)
        ids[:, :count], ids[:, count:] = self.missing_rows + ~np.isnan(places[:, ::2]), self.axis_rows
        weights[:, count:] = np.nan_to_num(places.clip(-self.reach, self.reach) / self.reach)


@register
class Point(ColumnKind):
    """Two numbers, written as `POINT(3 -4.5)`."""

    name = "point"
    tokens = PointTokens
    odd_values = OddValues(empty="", unseen="POINT(0 0)", huge="POINT(1e308 1e308)", tiny="POINT(-1e308 5e-324)")

    @classmethod
    def recognises(cls, values):
        return pa.types.is_string(values.type) and all(map(POINT.fullmatch, values.drop_null().to_pylist() or [""]))

    def parse(self, values):
        def axes(value):
            if value in (None, ""):
                return np.nan, np.nan
            if not (found := POINT.fullmatch(str(value))):
                raise ValueError("expected POINT(x y)")
            return float(found[1]), float(found[2])

        return np.array(convert_each(axes, values)).reshape(-1, 2)

    def fit(self, batches, rows):
        reach = np.nanmax(np.abs(np.vstack([with_width(batch, 2) for batch in batches])), axis=0)
        return Fitted(width=2, scale=tuple(reach.tolist()))

    def to_json(self, cell, spell):
        return None if np.isnan(cell[0]) else f"POINT({cell[0]} {cell[1]})"


if __name__ == "__main__":
    runpy.run_module("coldrank", run_name="__main__")
