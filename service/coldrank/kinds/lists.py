"""A list: any number of categories' values, such as an item's tags."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
import orjson
import pyarrow as pa

from coldrank.kinds.base import ColumnKind, Fitted, OddValues, RawForm, common, drawn
from coldrank.kinds.category import Category
from coldrank.kinds.columns import MISSING, Array, BadValue, Values, convert_each
from coldrank.kinds.keys import key_of

DEFAULT_LENGTH = 64
MAX_LIST = 4096  # values of one list
_TOO_LONG = f"the list is past the limit of {MAX_LIST:,} values"
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_ELEMENT = re.compile(rf"""{_QUOTED}|np\.str_\((?:{_QUOTED})\)|[^\s,"'\[\]][^,\[\]]*+""")
_BRACKETED = re.compile(rf"\s*+\[(?:[\s,]++|{_ELEMENT.pattern})*+\]\s*+")
_SPACED = re.compile(r"\s*+\[(?:[\s\d.+-]++|(?<=[\d.])e[+-]|nan|None|True|False)*+\]\s*+")  # numpy sets no commas
# The elements of `array([1, 2], dtype=int8)`, of a tuple, and of a set or a PostgreSQL array.
_WRAPPED = re.compile(
    r"\s*+(?:(?:array|tensor)\(\[(.*)\](?:,\s*+\w++=[^\[\]]*)?\)"
    r"|\(((?:(?:[^(),|]++|\([^()]*+\))*+,)++(?:[^(),|]++|\([^()]*+\))*+|)\)"
    r"|\{([^{}]*+)\})\s*+",
    re.DOTALL,
)
_NUMPY_SCALAR = re.compile(r"np\.(?:\w++\((.*)\)|(True|False)_|(nan))", re.DOTALL)
_NUMPY_DECIMAL = re.compile(r"-?\d++\.(?:\d*+e[+-]\d++)?")  # 12. and 1.2e+01
_NO_ELEMENT = ("null", "NULL", "None", "nan", "NaN")


class List(ColumnKind):
    name = "list"
    option_names: ClassVar[tuple[str, ...]] = ("separator", "max_length", "padding", "hash_buckets")
    raw_form: ClassVar[RawForm] = "list"
    odd_values = OddValues(empty=[], unseen=["never seen", -77], huge=list(range(2000)), tiny=[1] * 2000)

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        return isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)

    def elements(self, value: Any) -> Sequence[Any]:
        return split_list(value, self.options.separator)

    def parse(self, values: Values) -> Array:
        limit, exact = self.options.max_length or DEFAULT_LENGTH, self.options.exact_accents
        absent = MISSING, key_of(self.options.padding, exact)

        def keys(value: Any) -> list[int]:
            elements = self.elements(value)
            if len(elements) > MAX_LIST:
                raise ValueError(_TOO_LONG)
            return [key for element in elements if (key := key_of(element, exact)) not in absent][:limit]

        rows = convert_each(keys, values)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return _padded(np.fromiter(chain.from_iterable(rows), np.int64), lengths)

    def parse_arrow(self, values: pa.Array) -> Array:
        if not self.recognises(values):
            return super().parse_arrow(values)
        lengths = values.value_lengths().fill_null(0).to_numpy()
        if lengths.max(initial=0) > MAX_LIST:
            raise BadValue(_TOO_LONG, int(np.argmax(lengths > MAX_LIST)))
        rows = np.repeat(np.arange(len(values)), lengths)
        try:
            keys = Category(self.options).parse_arrow(values.flatten())[:, 0]
        except BadValue as error:
            raise BadValue(str(error), int(rows[error.position])) from error
        kept = (keys != MISSING) & (keys != key_of(self.options.padding, self.options.exact_accents))
        limit = self.options.max_length or DEFAULT_LENGTH
        lengths = np.bincount(rows[kept], minlength=len(values))
        places = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        return _padded(keys[kept][places < limit], np.minimum(lengths, limit))

    def fit(self, batches: Iterable[Array], rows: int) -> Fitted:
        longest = (int((batch != MISSING).any(axis=0).sum()) for batch in batches)
        return Fitted(width=self.options.max_length or max([1, *longest]))

    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        return [spell(key) for key in cell if key != MISSING] or None

    def made_up(self, values: list[Any], fitted: Fitted, random: np.random.Generator) -> list[Any]:
        """Lists of the real lengths, filled with common elements."""
        pool = common([element for value in values for element in dict.fromkeys(value or ())])
        lengths = drawn([len(value or ()) for value in values], len(values), random)
        return [drawn(pool, length, random) if pool and length else None for length in lengths]


def _padded(keys: Array, lengths: Array) -> Array:
    """The keys of all rows, end to end, as a column."""
    column = np.full((len(lengths), lengths.max(initial=1)), MISSING)
    column[np.arange(column.shape[1]) < lengths[:, None]] = keys
    return column


def _printed_list(text: str) -> list[Any]:
    """The elements of a list as JSON, Python, numpy or SQL prints it."""
    if _SPACED.fullmatch(text):
        elements = text.strip()[1:-1].split(maxsplit=MAX_LIST)
        if len(elements) > 1 and "..." in elements:
            raise ValueError("the list was shortened with ... when it was printed; write it as JSON")
    else:
        elements = [found[0].strip() for found in islice(_ELEMENT.finditer(text), MAX_LIST + 1)]
    return list(map(_printed_value, elements))


def _printed_value(element: str) -> Any:
    if scalar := _NUMPY_SCALAR.fullmatch(element):
        element = "".join(scalar.groups(""))
    if not element or element in _NO_ELEMENT:
        return None
    return float(element) if _NUMPY_DECIMAL.fullmatch(element) else _unquoted(element)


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
        wrapped = _WRAPPED.fullmatch(value)
        text = f"[{''.join(wrapped.groups(''))}]" if wrapped else value
        if "[" in text and _BRACKETED.fullmatch(text):
            return _printed_list(text)
        return value.replace(separator, "|").split("|", MAX_LIST)  # one more than the limit shows the excess
    if isinstance(value, list | tuple):
        return value
    return value.tolist() if isinstance(value, np.ndarray) else (value,)
