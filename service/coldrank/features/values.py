"""Raw values as columns that no model version owns.

Every column is a 2-D array with one row per record. A category is one int64 *key* and a list is a row of keys padded
with `MISSING`; a number is one float64, NaN when missing. The key of an integer, however it is spelt (7, 7.0, "7",
and true for 1), is the integer itself. Any other value's key is the XXH3-64 hash of its text, with seed 0.
"""

import math
import re
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any, Literal

import numpy as np
import orjson
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from coldrank.errors import shown
from coldrank.spec import Column
from coldrank.spec.features import DEFAULT_LIST_LENGTH

Array = NDArray[Any]
Columns = dict[str, Array]
Values = Sequence[Any] | Array

MISSING = -(2**63)  # so this one integer cannot be a value
MAX_TEXT = 4096  # characters of one value
MAX_LIST = 4096  # values of one list
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,18})(?:\.0+)?")
_WORDS = {"": MISSING, "true": 1, "True": 1, "TRUE": 1, "false": 0, "False": 0, "FALSE": 0}
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")

NO_VALUE = ("NA", "N/A", "#N/A", "<NA>", "NaN", "Null", "None", "\\N", "-")  # among numbers, in any letter case
# How a log and feedback spell a label, as patterns that Python and DuckDB both read.
CLICK, NO_CLICK = "(?i)1([.,]0+)?|true|t|yes|y", "(?i)0([.,]0+)?|false|f|no|n"
_ELEMENT = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s,"'\[\]][^,\[\]]*+""")
_BRACKETED = re.compile(rf"\s*+\[(?:[\s,]++|{_ELEMENT.pattern})*+\]\s*+")
_SPACED_INTEGERS = re.compile(r"\s*+\[[\s\d-]*+\]\s*+")


class BadValue(ValueError):
    """The value at `position` does not fit its column. Callers say which file or field that was."""

    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


def _stripped(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(f"text of {len(text):,} characters is past the limit of {MAX_TEXT:,}")
    return text.strip()


def key_of(value: Any) -> int:
    """The key of one category value."""
    return _recent_key(value) if type(value) is str and len(value) <= 64 else _key(value)


def _key(value: Any) -> int:
    if isinstance(value, str):
        text = _stripped(value)
        if text in _WORDS:
            return _WORDS[text]
        if text[0] <= "9" and (integer := _INTEGER.fullmatch(text)):
            return _key(int(integer[1]))
    elif isinstance(value, int | np.integer | np.bool_):
        if MISSING <= int(value) < 2**63:
            return int(value)
        text = str(value)
    elif isinstance(value, float | np.floating):
        if math.isnan(value):
            return MISSING
        if math.fabs(value) > 2**53:
            raise ValueError(f"{value} is too large to be exact as a decimal; write it as text or as an integer")
        if value == int(value):
            return int(value)
        text = str(value)
    elif value is None:
        return MISSING
    else:
        raise ValueError(f"expected text or an integer, got {shown(value)}")
    digest = xxh3_64_intdigest(text.encode(errors="surrogatepass"))
    return digest - 2**64 if digest >= 2**63 else digest


_recent_key = lru_cache(1 << 16)(_key)


def _number_of(value: Any) -> float:
    if isinstance(value, str):
        text = _stripped(value)
        if text in _WORDS:
            return _WORDS[text] if text else math.nan
        if _NUMBER.fullmatch(text):
            return float(text)
    elif isinstance(value, int | float | np.number | np.bool_):
        return float(value)
    elif value is None:
        return math.nan
    raise ValueError(f"expected a number, got {shown(value)}")


def _printed_list(text: str) -> list[str]:
    """The elements of a list as JSON, Python, numpy or SQL prints it."""
    if _SPACED_INTEGERS.fullmatch(text):
        return text.strip()[1:-1].split()
    elements = (found[0].strip() for found in islice(_ELEMENT.finditer(text), MAX_LIST + 1))
    return ["" if element in ("null", "NULL", "None") else _unquoted(element) for element in elements]


def _unquoted(element: str) -> str:
    if element[0] not in "\"'":
        return element
    if "\\" not in element:
        return element[1:-1]
    try:
        return str(orjson.loads(element))
    except orjson.JSONDecodeError:
        return re.sub(r"\\(.)", r"\1", element[1:-1])


def split_list(value: Any, separator: str) -> Sequence[Any]:
    """The elements of one list value. Text that is no printed list splits at `|` and at the column's separator."""
    if isinstance(value, str):
        if "[" in value and _BRACKETED.fullmatch(value):
            return _printed_list(value)
        return value.replace(separator, "|").split("|")
    if isinstance(value, list | tuple):
        return value
    return value.tolist() if isinstance(value, np.ndarray) else (value,)


def _each(convert: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    """`convert` of every value, worked out once per distinct value where the values can be hashed."""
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


def _as_list(values: Values) -> Sequence[Any]:
    return values.tolist() if isinstance(values, np.ndarray) else values


def _plain(values: Values, code: Literal["q", "d"]) -> Array | None:
    """The values as int64 ("q") or float64 ("d"), if none of them needs a closer look."""
    if isinstance(values, np.ndarray):
        fits = type(values) is np.ndarray and values.ndim == 1 and np.can_cast(values.dtype, code)
        return values.astype(code) if fits and values.dtype != np.float32 else None
    try:
        return np.frombuffer(array(code, values), code)  # unlike numpy, it refuses text, None and inexact integers
    except (TypeError, OverflowError):
        return None


def to_keys(values: Values) -> Array:
    """int64 [n]."""
    plain = _plain(values, "q")
    return np.array(_each(key_of, _as_list(values)), np.int64) if plain is None else plain


def _to_numbers(values: Values) -> Array:
    plain = _plain(values, "d")
    return np.array(_each(_number_of, _as_list(values)), np.float64) if plain is None else plain


def _to_lists(values: Values, column: Column) -> Array:
    limit = column.max_length or DEFAULT_LIST_LENGTH

    def keys(value: Any) -> list[int]:
        elements = split_list(value, column.separator)
        if len(elements) > MAX_LIST:
            raise ValueError(f"the list is past the limit of {MAX_LIST:,} values")
        return [key for key in map(key_of, elements) if key != MISSING][:limit]

    rows = _each(keys, _as_list(values))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    padded = np.full((len(rows), lengths.max(initial=1)), MISSING)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.fromiter(chain.from_iterable(rows), np.int64)
    return padded


def to_column(values: Values, column: Column) -> Array:
    """Python values, or a 1-D (masked) array of them, as a column. Raises `BadValue`."""
    if column.kind == "list":
        return _to_lists(values, column)
    return (_to_numbers(values) if column.kind == "number" else to_keys(values))[:, None]


def missing_column(column: Column, rows: int) -> Array:
    return np.full((rows, 1), np.nan if column.kind == "number" else MISSING)


def is_missing(column: Array) -> Array:
    """bool [n]: the rows with no value, which for a list means an empty one."""
    first = column[:, 0]
    return np.isnan(first) if first.dtype.kind == "f" else np.asarray(first == MISSING)


def with_width(keys: Array, width: int) -> Array:
    """A list column cut or padded to `width` values."""
    if keys.shape[1] >= width:
        return keys if keys.shape[1] == width else keys[:, :width]
    padded = np.full((len(keys), width), MISSING)
    padded[:, : keys.shape[1]] = keys
    return padded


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
