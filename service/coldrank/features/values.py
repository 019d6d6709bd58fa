"""Columns of any kind: making them from raw values, and putting them together. `kinds.columns` has their layout."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from coldrank.kinds import kind_of
from coldrank.kinds.columns import MISSING as MISSING
from coldrank.kinds.columns import Array as Array
from coldrank.kinds.columns import BadValue as BadValue
from coldrank.kinds.columns import Values
from coldrank.kinds.columns import with_width as with_width
from coldrank.kinds.keys import MAX_TEXT as MAX_TEXT
from coldrank.kinds.keys import key_of as key_of
from coldrank.kinds.keys import to_keys as to_keys
from coldrank.kinds.lists import split_list as split_list
from coldrank.spec import Column

Columns = dict[str, Array]

NO_VALUE = ("NA", "N/A", "#N/A", "<NA>", "NaN", "Null", "None", "\\N", "-")  # among numbers, in any letter case


def to_column(values: Values | pa.Array | pa.ChunkedArray, column: Column) -> Array:
    """Python values, a 1-D (masked) numpy array of them, or an Arrow array, as a column. Raises `BadValue`."""
    kind = kind_of(column)
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    return kind.parse_arrow(values) if isinstance(values, pa.Array) else kind.parse(values)


def missing_column(column: Column, rows: int) -> Array:
    return np.full((rows, 1), kind_of(column).missing)


def is_missing(column: Array) -> Array:
    """bool [n]: the rows with no value, which for a list means an empty one."""
    first = column[:, 0]
    return np.isnan(first) if first.dtype.kind == "f" else np.asarray(first == MISSING)


def stack(parts: Sequence[Array]) -> Array:
    """The batches of one column, end to end. A lone one is not copied."""
    width = max(part.shape[1] for part in parts)
    return parts[0] if len(parts) == 1 else np.concatenate([with_width(part, width) for part in parts])


def choose(use_first: Array, first: Array, second: Array) -> Array:
    """Row by row, one of two columns of the same kind."""
    width = max(first.shape[1], second.shape[1])
    return np.where(use_first[:, None], with_width(first, width), with_width(second, width))


def take(columns: Columns, rows: Array | slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}
