"""A time: a moment, such as the one at which an item was published."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.errors import shown
from coldrank.kinds.base import Fitted, OddValues
from coldrank.kinds.columns import Array, BadValue, Values, convert_each
from coldrank.kinds.moments import Notation, parse_times
from coldrank.kinds.number import Number

_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799  # the years 1 and 9999, which ISO 8601 can write


class Time(Number):
    """Its column holds seconds since 1970. As a feature of its own, it is read like any number."""

    name = "time"
    option_names = ()
    raw_form = "time"
    advice = "Mend it, list it in data.csv.missing if it means no value, or set data.csv.time_format"
    odd_values = OddValues(empty="", unseen="1999-09-09T09:09:09Z", huge="9999-12-31", tiny="0001-01-01")

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))

    def parse(self, values: Values) -> Array:
        return self.parse_arrow(pa.array(convert_each(_text_of, values), pa.string()))

    def parse_arrow(self, values: pa.Array) -> Array:
        if pa.types.is_dictionary(values.type) or pa.types.is_nested(values.type):
            return self.parse(values.to_pylist())
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            values = pc.if_else(pc.equal(pc.utf8_trim_whitespace(values), ""), None, values)
        return np.clip(seconds(values, None), _EARLIEST, _LATEST)[:, None]

    def parse_plain(self, value: Any) -> None:
        """Even a number has to be parsed, since it may count milliseconds."""

    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        return None if math.isnan(cell[0]) else f"{np.datetime64(round(cell[0] * 1e6), 'us')}Z".replace(".000000", "")

    def made_up(self, values: list[Any], fitted: Fitted, random: np.random.Generator) -> list[Any]:
        drawn = super().made_up(values, fitted, random)
        return [self.to_json([each], str) if isinstance(each, float) else each for each in drawn]


def seconds(values: pa.Array, notation: Notation | None) -> Array:
    """float64 [n]: `parse_times` in seconds, for values that may be null. Raises `BadValue`."""
    column, rows = np.full(len(values), np.nan), np.flatnonzero(~np.asarray(values.is_null(nan_is_null=True)))
    try:
        column[rows] = parse_times(values.take(rows), notation) / 1e6
    except BadValue as error:
        raise BadValue(str(error), int(rows[error.position])) from error
    return column


def _text_of(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise ValueError(f"expected a time, got {shown(value)}")
    return None if value is None or value != value else str(value)
