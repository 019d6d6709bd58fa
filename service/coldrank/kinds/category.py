"""A category: one value out of many, such as an id or a brand."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from coldrank.kinds.base import ColumnKind, OddValues
from coldrank.kinds.columns import MISSING, Array, Values
from coldrank.kinds.keys import MAX_TEXT, key_of, to_keys


class Category(ColumnKind):
    name = "category"
    option_names = ("hash_buckets",)
    raw_form = "code"
    advice = "Export the column again, or make it a number"
    odd_values = OddValues(empty="", unseen="never seen", huge=2**63 - 1, tiny=-(2**63) + 1)

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        return True

    def parse(self, values: Values) -> Array:
        return to_keys(values, self.options.exact_accents)[:, None]

    def parse_arrow(self, values: pa.Array) -> Array:
        if pa.types.is_signed_integer(values.type):
            return self.parse(values.cast(pa.int64()).fill_null(MISSING).to_numpy())
        if pa.types.is_float32(values.type):  # a client sends 0.1, and not the 0.10000000149 that widening gives
            values = values.cast(pa.string()).cast(pa.float64())
        return super().parse_arrow(values)

    def parse_plain(self, value: Any) -> int | None:
        if type(value) is str:
            return key_of(value, self.options.exact_accents) if len(value) <= MAX_TEXT else None
        return value if type(value) is int and MISSING < value < 2**63 else None

    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        return None if cell[0] == MISSING else spell(cell[0])
