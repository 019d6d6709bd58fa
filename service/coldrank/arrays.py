"""numpy arrays and data frames where a request has lists. No library of data frames is imported here."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from coldrank.errors import RequestError
from coldrank.features.values import Array


class Frame(Protocol):
    """A data frame of pandas or polars, an Arrow table, or any other table that offers its rows to Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def is_frame(value: Any) -> bool:
    """A series offers its rows too, but has no columns."""
    return hasattr(value, "__arrow_c_stream__") and (hasattr(value, "columns") or hasattr(value, "schema"))


def record_batches(frame: Any) -> tuple[pa.RecordBatchReader, list[str]]:
    """A frame's rows, and the names of its real columns. pandas passes a nameless index off as a column."""
    reader = pa.RecordBatchReader.from_stream(frame)
    return reader, [name for name in reader.schema.names if not name.startswith("__index_level_")]


def as_items(items: Any) -> Any:
    """`items` with a frame as an object of columns, and with each series as a numpy array or a list."""
    if is_frame(items):
        try:
            reader, names = record_batches(items)
            table = reader.read_all()
        except (pa.ArrowException, ValueError) as error:
            raise RequestError("items", f"the data frame cannot be read: {error}") from error
        items = {name: table[name] for name in names}
    return {name: _column(each) for name, each in items.items()} if isinstance(items, dict) else _column(items)


def _column(values: Any) -> Any:
    """numpy has no null for integers, and would turn a series with one into inexact decimals."""
    if not isinstance(values, pa.Array) and not hasattr(values, "__arrow_c_stream__"):
        return np.asarray(values) if hasattr(values, "to_numpy") else values
    try:
        arrow = pa.chunked_array([values] if isinstance(values, pa.Array) else values)
    except pa.ArrowException:  # such as text beside numbers
        return np.asarray(values)
    is_plain = pa.types.is_floating(arrow.type) or (pa.types.is_integer(arrow.type) and not arrow.null_count)
    return arrow.to_numpy() if is_plain else arrow.to_pylist()


def as_python(value: Any) -> Any:
    """A numpy number as a Python one, and an array or a series as a list. Anything else stays as it is."""
    if isinstance(value, np.generic):
        return value.item()
    column = _column(value)
    return listed(column) if isinstance(column, np.ndarray) and column.ndim else column


def listed(values: Array | Sequence[Any]) -> list[Any]:
    """A column as JSON would have it. NaN, NaT and a masked value are null, so the tables fill them in."""
    if not isinstance(values, np.ndarray):
        return values if isinstance(values, list) else list(values)
    plain = values.tolist()
    if values.dtype.kind not in "fO":
        return list(plain)
    return [None if isinstance(value, float) and value != value else value for value in plain]
