"""What an encoder learns from the training rows."""

from dataclasses import dataclass, field

import numpy as np

from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, Array, Columns, with_width
from coldrank.spec import Strict


class Statistics(Strict):
    features: tuple[str, ...]  # those of the spec that the model reads
    widths: dict[str, int]  # values read per list; 1 for any other input
    edges: dict[str, tuple[float, ...]]  # distinct quantiles per number
    prior: float  # the label rate

    def keys(self, name: str, columns: Columns) -> Array:
        """An input as keys, [n, width]. A number's key is its bucket."""
        if name not in self.edges:
            return with_width(columns[name], self.widths[name])
        numbers = columns[name]
        return np.where(np.isnan(numbers), MISSING, np.searchsorted(self.edges[name], numbers, side="right"))

    def tuples(self, names: tuple[str, ...], columns: Columns) -> Array:
        return self.keys(names[0], columns) if len(names) == 1 else tuples([self.keys(name, columns) for name in names])


def _no_keys() -> KeyIndex:
    return KeyIndex(np.empty(0, np.int64))


@dataclass(frozen=True)
class Vocabularies:
    """The frequent values of all a side's features, salted by feature, and the frequent pairs of all crosses.

    A key's position decides its embedding row, so keys are only ever appended.
    """

    user: KeyIndex = field(default_factory=_no_keys)
    item: KeyIndex = field(default_factory=_no_keys)
    pairs: Array = field(default_factory=lambda: np.empty(0, np.int32))  # sums of two codes, most frequent first
