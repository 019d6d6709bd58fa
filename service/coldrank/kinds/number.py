"""A number: an amount, such as a price."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from coldrank.errors import shown
from coldrank.kinds.base import ColumnKind, Fitted, OddValues, RawForm, Tokens, common, drawn
from coldrank.kinds.columns import MISSING, Array, Values, convert_all
from coldrank.kinds.keys import WORDS, stripped

BUCKETS = 16
_QUANTILE_ROWS = 1_000_000
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


class NumberTokens(Tokens):
    """A number has one token for its quantile bucket, and one whose weight is its rank in [-1.5, 1.5].

    Its rows are one for the rank, one for a missing value, and then the buckets.
    """

    def __init__(self, fitted: Sequence[Fitted], first_row: int) -> None:
        self._edges = [np.array(each.scale) for each in fitted]
        self._steps = [np.arange(len(edges), dtype=np.float64) for edges in self._edges]
        sizes = np.array([len(edges) for edges in self._edges], np.int32)
        self._rank_steps = 3 / np.maximum(sizes - 1, 1)
        self._rank_rows = (first_row + np.cumsum(sizes + 2) - (sizes + 2)).astype(np.int32)
        self.rows, self.missing_rows = int((sizes + 2).sum()), self._rank_rows + 1
        self.owners = [*range(len(fitted))] * 2

    def encode(self, columns: list[Array], ids: Array, weights: Array) -> None:
        numbers, count = np.concatenate(columns, axis=1), len(columns)
        places = np.empty_like(numbers)
        for position, (edges, steps) in enumerate(zip(self._edges, self._steps, strict=True)):
            places[:, position] = np.interp(numbers[:, position], edges, steps)
        present = numbers == numbers
        ids[:, :count] = np.where(present, places + 1, 0).astype(np.int32) + self.missing_rows
        ids[:, count:] = self._rank_rows
        weights[:, count:] = np.where(present, places * self._rank_steps - 1.5, 0)


class Number(ColumnKind):
    name = "number"
    option_names: ClassVar[tuple[str, ...]] = ("missing",)
    raw_form: ClassVar[RawForm] = "number"
    advice = "Mend it, list it in data.csv.missing if it means no value, or make the column a category"
    tokens = NumberTokens
    odd_values = OddValues(empty="", unseen=0.123, huge=1.7e308, tiny=-1.7e308)

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        return isinstance(values, pa.lib.IntegerArray | pa.FloatingPointArray)

    def parse(self, values: Values) -> Array:
        return convert_all(partial(_number_of, self.options.missing), values, "d")[:, None]

    def parse_arrow(self, values: pa.Array) -> Array:
        if not self.recognises(values):
            return super().parse_arrow(values)
        return self.parse(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def parse_plain(self, value: Any) -> float | None:
        return value if type(value) is float or (type(value) is int and MISSING < value < 2**63) else None

    def fit(self, batches: Iterable[Array], rows: int) -> Fitted:
        random = np.random.default_rng(0)
        drawn = np.concatenate([batch[random.random(len(batch)) * rows < _QUANTILE_ROWS, 0] for batch in batches])
        return Fitted(scale=bucket_edges(drawn[np.isfinite(drawn)]))

    def keys(self, column: Array, fitted: Fitted) -> Array:
        """A number's key is its bucket."""
        return np.where(np.isnan(column), MISSING, np.searchsorted(fitted.scale, column, side="right"))

    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        return cell[0] if math.isfinite(cell[0]) else None

    def made_up(self, values: list[Any], fitted: Fitted, random: np.random.Generator) -> list[Any]:
        """In place of each rare number stands one of the edges, which a bundle holds anyway."""
        shared = common(values)
        return drawn(shared + drawn(fitted.scale, len(values) - len(shared), random), len(values), random)


def bucket_edges(numbers: Array, buckets: int = BUCKETS) -> tuple[float, ...]:
    """Where the buckets start. A value that would fill a bucket gets its own, and the rest share the other buckets.

    Plain quantiles of a number that is mostly 0 would all be 0, and leave one bucket for every other value.
    """
    distinct, counts = np.unique(numbers, return_counts=True)
    edges = []
    while buckets > 1 and counts.max(initial=0) * buckets > counts.sum():
        commonest = counts.argmax()
        edges += distinct[commonest : commonest + 2].tolist()  # the next value ends its bucket
        counts[commonest], buckets = 0, buckets - 1
    if counts.any():
        edges += np.quantile(distinct.repeat(counts), np.linspace(0, 1, buckets + 1), method="nearest").tolist()
    return tuple(sorted(set(edges))) or (0.0,)


def _number_of(missing: tuple[str, ...], value: Any) -> float:
    if isinstance(value, str):
        text = stripped(value)
        if not text or text in missing:
            return math.nan
        if text in WORDS:
            return WORDS[text]
        if _NUMBER.fullmatch(text):
            return float(text)
    elif isinstance(value, int | float | np.number | np.bool_):
        return float(value)
    elif value is None:
        return math.nan
    raise ValueError(f"expected a number, got {shown(value)}")
