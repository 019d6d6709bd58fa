"""The one parser of labels, for log files and for feedback."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.errors import shown
from coldrank.features.values import NO_VALUE, Array, BadValue, to_column
from coldrank.spec import Column, Data

_CLICK = re.compile(r"\+?1([.,]0*)?(e\+0+)?|true|t|yes|y", re.IGNORECASE)
_NO_CLICK = re.compile(r"(0|-1)([.,]0*)?(e\+0+)?|false|f|no|n", re.IGNORECASE)
_EMPTY = {"", *map(str.lower, NO_VALUE)}
NUMBER = Column(kind="number")
_LARGEST = 1e30  # of a numeric label, which is kept as a float32


def parse_labels(values: pa.Array | pa.ChunkedArray, *, may_be_empty: bool = False) -> Array:
    """bool [n], from text, numbers or booleans. -1 is read as 0. Raises `BadValue`."""
    distinct = pc.unique(values)
    places, clicks = np.asarray(pc.index_in(values, distinct)), []
    for place, value in enumerate(distinct.to_pylist()):
        text = "" if value is None else str(value).strip()
        clicks.append(bool(_CLICK.fullmatch(text)))
        if not clicks[-1] and not _NO_CLICK.fullmatch(text) and not (may_be_empty and text.lower() in _EMPTY):
            problem = f"{shown(value) if text else 'an empty value'} is no label; expected 1 or 0, true or false"
            raise BadValue(problem, int((places == place).argmax()))
    return np.asarray(np.array(clicks, bool)[places])


def is_empty(values: pa.Array) -> Array:
    """bool [n]: the rows that have no label."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(values.cast(pa.string()))).fill_null("")
    return np.asarray(pc.is_in(texts, pa.array(_EMPTY)))


def is_amount(data: Data, name: str) -> bool:
    """Whether one of `data.outcomes` holds numbers, and not ones and zeros."""
    return name == data.position or data.further_labels[name].kind == "number"


def parse_outcome(data: Data, name: str, values: pa.Array | pa.ChunkedArray) -> Array:
    """float32 [n, 1], for one of `data.outcomes`. Raises `BadValue`.

    An empty label is 0, since logs join purchases and watch times onto the few rows that have any. An empty position
    is NaN.
    """
    if not is_amount(data, name):
        return parse_labels(values, may_be_empty=True).astype(np.float32)[:, None]
    return parse_amounts(values) if name == data.position else np.nan_to_num(parse_amounts(values))


def parse_amounts(values: pa.Array | pa.ChunkedArray) -> Array:
    """float32 [n, 1], with NaN where there is none. Raises `BadValue`."""
    numbers = to_column(values, NUMBER)
    if (huge := np.abs(numbers[:, 0]) > _LARGEST).any():
        raise BadValue(f"{numbers[huge.argmax(), 0]:g} is too large", int(huge.argmax()))
    return numbers.astype(np.float32)
