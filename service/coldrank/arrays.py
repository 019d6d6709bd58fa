"""numpy arrays and data frames where a request has lists. No library of data frames is imported here."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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


def as_written(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A frame's column in a type that Parquet has. The intervals of `pandas.cut` become text, such as `10..20`."""
    inner = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if getattr(inner, "extension_name", None) != "pandas.interval":
        return column.cast(_without_views(column.type))
    return pa.chunked_array(list(map(_interval_texts, column.chunks)), pa.string())


def _interval_texts(intervals: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(intervals.type):
        return _interval_texts(intervals.dictionary).take(intervals.indices)
    return pc.binary_join_element_wise(*(end.cast(pa.string()) for end in intervals.storage.flatten()), "..")


def _without_views(type: pa.DataType) -> pa.DataType:
    """Arrow's Parquet writer takes no dictionary of string views, which is what polars makes of a category."""
    if pa.types.is_dictionary(type) and pa.types.is_string_view(type.value_type):
        return pa.dictionary(type.index_type, pa.large_string())
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_without_views(field.type)) for field in type])
    if pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type):
        return pa.large_list(_without_views(type.value_type))
    return type


def as_items(items: Any) -> Any:
    """`items` with a frame as an object of columns, and with each series as a numpy array or a list."""
    if is_frame(items):
        try:
            reader, names = record_batches(items)
            table = reader.read_all()
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise RequestError("items", f"the data frame cannot be read: {error}") from error
        items = _counted_index(table) | {name: table[name] for name in names}
    return {name: _column(each) for name, each in items.items()} if isinstance(items, dict) else _column(items)


def _counted_index(table: pa.Table) -> dict[str, Array]:
    """A named index of evenly spaced integers, which pandas gives as no column, but as its start, stop and step."""
    indexes = (each for each in (table.schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict))
    return {each["name"]: np.arange(each["start"], each["stop"], each["step"]) for each in indexes if each["name"]}


def _column(values: Any) -> Any:
    """numpy has no null for integers, and would turn a series with one into inexact decimals."""
    if not isinstance(values, pa.Array) and not hasattr(values, "__arrow_c_stream__"):
        return np.asarray(values) if hasattr(values, "to_numpy") else values
    try:
        arrow = pa.chunked_array([values] if isinstance(values, pa.Array) else values)
    except (pa.ArrowException, TypeError):  # such as text beside numbers, or a sparse series
        return np.asarray(values)
    arrow = as_written(arrow)
    if pa.types.is_decimal(arrow.type) or arrow.type == pa.uuid():  # a log's reader has these as text too
        return [None if each is None else str(each) for each in arrow.to_pylist()]
    is_plain = pa.types.is_floating(arrow.type) or (pa.types.is_integer(arrow.type) and not arrow.null_count)
    return arrow.to_numpy() if is_plain else arrow.to_pylist()


def as_python(value: Any) -> Any:
    """A numpy number as a Python one, and an array or a series as a list. Anything else stays as it is."""
    return value.item() if isinstance(value, np.generic) else _as_list(value)


def as_object(values: Any) -> Any:
    """A dict with each array or series in it as a list, and with None for a value that is missing."""
    if not isinstance(values, dict):
        return values
    return {name: None if _is_null(value) else _as_list(value) for name, value in values.items()}


def _is_null(value: Any) -> bool:
    """pandas has a null of its own, which refuses to be compared."""
    return value != value if isinstance(value, float) else type(value).__name__ == "NAType"


def _as_list(value: Any) -> Any:
    column = _column(value)
    return listed(column) if isinstance(column, np.ndarray) and column.ndim else column


def listed(values: Array | Sequence[Any]) -> list[Any]:
    """A column as JSON would have it. NaN, NaT and a masked value are null, so the tables fill them in."""
    if not isinstance(values, np.ndarray):
        return values if isinstance(values, list) else list(values)
    plain = values.tolist()
    if values.dtype.kind not in "fO":
        return list(plain)
    if values.dtype.kind == "f" and values.ndim == 2:  # vectors, of which one that is all NaN is none
        return [row if any(each == each for each in row) else None for row in plain]
    return [None if _is_null(value) else value for value in plain]
