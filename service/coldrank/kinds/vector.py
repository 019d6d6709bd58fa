"""A vector: a fixed count of numbers, such as an embedding that another model has made.

Its column is float32 [n, length], with NaN in the rows that have none. A column without any may be [n, 1].
Such a row reads the vector of its user or item, unless it starts with `ABSENT`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from coldrank.errors import shown
from coldrank.kinds.base import ColumnKind, Fitted, OddValues, Options, Tokens
from coldrank.kinds.columns import Array, BadValue, Values, convert_each
from coldrank.kinds.projection import Projection

MIN_LENGTH, MAX_LENGTH = 2, 4096
DEFAULT_COMPONENTS = 64
MAX_MAGNITUDE = 1e15  # so that a sum of squares fits a float32
ABSENT = -np.inf  # a log says that this row had no vector at its time
_MAX_CHARACTERS = 48 * MAX_LENGTH  # of a vector that is written as text
_TOO_LONG = f"the vector is past the limit of {MAX_LENGTH:,} numbers"
_NO_VECTOR = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-"})
# What Python, numpy, torch, R, Spark and PostgreSQL print around the numbers.
_WRAPPING = re.compile(r"""(?<![\w.])(?:[A-Za-z_][\w.]*+\(|[a-z_]++=[^,)]*+)|[()\[\]{}"']""")
_DECIMAL_COMMAS = re.compile(r"[;|]|\d\s++[-+\d]")  # they show by what else sets the numbers apart
_LOOKED_AT = 200  # values, to recognise a column
_LEAST_BARE_LENGTH = 4  # fewer numbers without brackets may be a size, a range or a pair of coordinates
_NOTHING = np.empty(0)


class VectorTokens(Tokens):
    """A vector has one token for whether it is there, and one per principal component, whose weight is that component.

    Its field is therefore a linear map of the vector, which a model learns as it learns any embedding. The columns
    that this class encodes hold the components, and not the vectors.
    """

    def __init__(self, fitted: Sequence[Fitted], first_row: int) -> None:
        counts = [Projection.count_in(each) for each in fitted]
        self.owners = [*range(len(fitted)), *np.repeat(range(len(fitted)), counts).tolist()]
        self.missing_rows = (first_row + 2 * np.arange(len(fitted))).astype(np.int32)
        self.rows = 2 * len(fitted) + sum(counts)
        self._component_rows = np.arange(first_row + 2 * len(fitted), first_row + self.rows, dtype=np.int32)

    def encode(self, columns: list[Array], ids: Array, weights: Array) -> None:
        count, components = len(columns), np.concatenate(columns, axis=1)
        ids[:, :count] = self.missing_rows + np.stack([each[:, 0] == each[:, 0] for each in columns], axis=1)
        ids[:, count:] = self._component_rows
        weights[:, count:] = np.where(components == components, components, 0)


class Vector(ColumnKind):
    name = "vector"
    option_names = ("length", "components")
    raw_form = "vector"
    advice = "Mend it, or leave it empty if there is no vector"
    tokens = VectorTokens

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        length = options.length or MIN_LENGTH
        self.odd_values = OddValues([], [0.5] + [0] * (length - 1), [MAX_MAGNITUDE / 2] * length, [-1e-40] * length)

    @property
    def missing(self) -> Any:
        return np.float32("nan")

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        """Lists of numbers with fractions, nearly all of one length. Lists of whole numbers are more likely ids."""
        is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
        if not is_text and not _holds_floats(values):
            return False
        some = values.drop_null()[:_LOOKED_AT].to_pylist()
        try:
            vectors = [numbers for numbers in map(_numbers_of, some) if len(numbers)]
        except ValueError:
            return False
        is_bare = is_text and not any(map(_WRAPPING.search, some))
        for length, count in Counter(map(len, vectors)).most_common(1):
            if count >= 0.9 * len(vectors) and length >= (_LEAST_BARE_LENGTH if is_bare else MIN_LENGTH):
                numbers = np.concatenate(vectors)
                return bool((numbers[np.isfinite(numbers)] % 1).any())
        return False

    def parse(self, values: Values) -> Array:
        rows = convert_each(_numbers_of, values)
        return self._column(np.concatenate([_NOTHING, *rows]), np.fromiter(map(len, rows), np.int64, len(rows)))

    def parse_arrow(self, values: pa.Array) -> Array:
        if not _holds_floats(values):
            return super().parse_arrow(values)
        return self._column(
            values.flatten().to_numpy(zero_copy_only=False), values.value_lengths().fill_null(0).to_numpy()
        )

    def _column(self, numbers: Array, lengths: Array) -> Array:
        """From the numbers of all rows, end to end. Where the spec gives no length, it is the commonest one."""
        present = lengths > 0
        if not present.any():
            return np.full((len(lengths), 1), self.missing)
        length = self.options.length or int(np.bincount(lengths[present]).argmax())
        if not MIN_LENGTH <= length <= MAX_LENGTH:
            problem = _TOO_LONG if length > MAX_LENGTH else "expected a list of numbers, got one number"
            raise BadValue(problem, int(np.argmax(lengths == length)))
        for at in np.flatnonzero(present & (lengths != length))[:1].tolist():
            raise BadValue(f"expected a vector of {length:,} numbers, got {lengths[at]:,}", at)
        if not -MAX_MAGNITUDE <= float(numbers.min()) <= float(numbers.max()) <= MAX_MAGNITUDE:
            at = int(np.argmin(np.abs(numbers, dtype=np.float64) <= MAX_MAGNITUDE))
            fault = f"is past the limit of {MAX_MAGNITUDE:g}" if np.isfinite(numbers[at]) else "is null or not finite"
            raise BadValue(f"its number at index {at % length} {fault}", int(np.flatnonzero(present)[at // length]))
        column = np.full((len(lengths), length), self.missing)
        column[present] = numbers.reshape(-1, length)
        return column

    def fit(self, batches: Iterable[Array], rows: int) -> Fitted:
        """`batches` is a sample that fits in memory."""
        return Projection.fit(np.concatenate(list(batches)), self.options.components or DEFAULT_COMPONENTS)

    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        return _rounded(cell) if cell[0] == cell[0] else None

    def made_up(self, values: list[Any], fitted: Fitted, random: np.random.Generator) -> list[Any]:
        """Random vectors around the mean, which a bundle holds anyway."""
        if not fitted.scale:
            return [None] * len(values)
        return list(map(_rounded, Projection(fitted).drawn(len(values), random).tolist()))


def _holds_floats(values: pa.Array) -> bool:
    is_list = isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    return is_list and bool(pa.types.is_floating(values.type.value_type))


def _rounded(numbers: list[float]) -> list[float]:
    return [float(f"{number:.5g}") for number in numbers]


def _numbers_of(value: Any) -> Array:
    """One value's numbers, of which a missing value has none. A null among them becomes NaN."""
    if isinstance(value, str):
        value = _printed_numbers(value)
    elif value is None or (isinstance(value, float) and value != value):
        return _NOTHING
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        if len(value) > MAX_LENGTH:
            raise ValueError(_TOO_LONG)
        with suppress(TypeError, ValueError, OverflowError):
            numbers = np.asarray(value, np.float64)
            if numbers.ndim == 1 or (numbers.ndim == 2 and len(numbers) == 1):  # a model may give a batch of one
                return numbers.ravel()
    raise ValueError(f"expected a list of numbers, got {shown(value)}")


def _printed_numbers(text: str) -> Any:
    """The numbers of a vector as JSON, Python, numpy or SQL prints it, or as they are joined by any usual mark."""
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(_TOO_LONG)
    if text.startswith("["):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)
    if text.strip().lower() in _NO_VECTOR:
        return []
    if "..." in text:
        raise ValueError("the vector was shortened with ... when it was printed; write it as JSON or Parquet")
    bare = _WRAPPING.sub("", text).strip().rstrip(", \n")
    if "." not in bare and _DECIMAL_COMMAS.search(bare):
        bare = bare.replace(",", ".")
    return bare.translate({ord(mark): " " for mark in ",;|"}).split()
