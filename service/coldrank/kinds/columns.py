"""Raw values as columns that no model version owns.

Every column is a 2-D array with one row per record. It holds either int64 *keys*, with `MISSING` where there is no
value, or float64 numbers (for a vector, float32), with NaN there. A row may have several of them, and is then
padded at its end.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Values = Sequence[Any] | Array

MISSING = -(2**63)  # so this one integer cannot be a value


class BadValue(ValueError):
    """The value at `position` does not fit its column. Callers say which file or field that was."""

    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


def blank_of(column: Array) -> float:
    """What stands for no value in this column."""
    return np.nan if column.dtype.kind == "f" else MISSING


def with_width(column: Array, width: int) -> Array:
    """A column cut or padded to `width` values a row."""
    if column.shape[1] >= width:
        return column if column.shape[1] == width else column[:, :width]
    padded = np.full((len(column), width), blank_of(column), column.dtype)
    padded[:, : column.shape[1]] = column
    return padded


def convert_each(convert: Callable[[Any], Any], values: Values) -> list[Any]:
    """`convert` of every value, worked out once per distinct value where the values can be hashed."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    try:
        distinct = set(values)
        converted = dict(zip(distinct, map(convert, distinct), strict=True))
        return list(map(converted.__getitem__, values))
    except (TypeError, ValueError, OverflowError):
        results = []
        for position, value in enumerate(values):
            try:
                results.append(convert(value))
            except (ValueError, OverflowError) as error:
                raise BadValue(str(error), position) from error
        return results


def convert_all(convert: Callable[[Any], Any], values: Values, code: Literal["q", "d"]) -> Array:
    """The values as int64 ("q") or float64 ("d"). `convert` is called only if some of them need a closer look."""
    if isinstance(values, np.ndarray):
        if type(values) is np.ndarray and values.ndim == 1 and np.can_cast(values.dtype, code):
            return values.astype(code)
    else:
        try:
            return np.frombuffer(array(code, values), code)  # unlike numpy, it refuses text, None and inexact integers
        except (TypeError, OverflowError):
            pass
    return np.array(convert_each(convert, values), code)
