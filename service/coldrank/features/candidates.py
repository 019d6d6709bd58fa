"""The features that read values which a request sends for each candidate, such as the retrieval stage's score.

They enter the pair stage, so the cached item terms stay valid. A number is a few dense values there. A category, a list
and a `combine` that reads any candidate column are codes, which share the vocabulary and the table of the other
combines. A value that is missing or rare reads zeros.
"""

from operator import itemgetter

import numpy as np

from coldrank.features.hashing import codes, salt
from coldrank.features.state import Inputs
from coldrank.features.values import MISSING, Array, Columns, is_missing
from coldrank.native.library import core, pointer
from coldrank.spec import Combine, Feature, Spec, operands

NUMBER_WIDTH = 3


class CandidateEncoder:
    """`features` are those of the pair stage. Throughout, a user's column may have one row for all the candidates."""

    def __init__(self, features: dict[str, Feature], spec: Spec, inputs: Inputs) -> None:
        self._inputs, own = inputs, spec.columns("candidate")
        sources = {name: operands(feature) or (name,) for name, feature in features.items()}
        # Each feature that reads a candidate column, counters included, with all the columns that it reads.
        self.sources = {name: read for name, read in sources.items() if own.keys() & read}
        self.numbers = [name for name in self.sources if name in own and inputs.kinds[name].is_amount]
        keyed = [
            name
            for name in self.sources
            if isinstance(features[name], Combine) or (name in own and name not in self.numbers)
        ]
        # The features of `pair_codes`, in its order, with their numbers of columns. Single values come first.
        self.coded = dict(sorted(((name, inputs.width(sources[name])) for name in keyed), key=itemgetter(1)))
        self._salts = {name: salt(f"candidate:{name}") for name in self.coded}
        self._scales = {name: _scale(inputs.fitted[name].scale) for name in self.numbers}

    def _keys(self, name: str, columns: Columns) -> Array:
        return self._inputs.tuples(self.sources[name], columns)

    def codes(self, columns: Columns) -> Array:
        """int32 `pair_codes`."""
        return np.concatenate([codes(self._keys(name, columns), each) for name, each in self._salts.items()], axis=1)

    def words(self, name: str, columns: Columns) -> Array:
        """int64 [n, width]: a coded feature's values in the vocabulary's spelling, or `MISSING`."""
        keys = self._keys(name, columns)
        return np.where(keys == MISSING, MISSING, codes(keys, self._salts[name]).astype(np.int64))

    def unknown(self, columns: Columns, vocabulary: Array) -> dict[str, Array]:
        """Per coded feature, bool [n]: the rows with a value that has no embedding of its own."""
        found = {}
        for name in self.coded:
            words = self.words(name, columns)
            known = vocabulary[np.isin(vocabulary, np.unique(words))]  # this way round is quick for a few rows
            found[name] = ((words != MISSING) & ~np.isin(words, known)).any(axis=1)
        return found

    def gaps(self, columns: Columns, vocabulary: Array) -> dict[str, tuple[int, int]]:
        """Per candidate column that is a feature: the rows where it is missing, and where a value of it is unknown."""
        unknown = self.unknown(columns, vocabulary)
        return {
            name: (int(is_missing(columns[name]).sum()), int(np.sum(unknown.get(name, 0))))
            for name, sources in self.sources.items()
            if sources == (name,)
        }

    def write_number(self, name: str, columns: Columns, target: Array, start: int) -> None:
        """Three columns of the contiguous float32 `target` from `start` on, which are all 0 for a missing number.

        They are its rank among the training values, in [-1.5, 1.5]; how far it lies within the lowest or the highest
        bucket, in [-2, 2], since a rank hardly tells those values apart; and a 1.
        """
        numbers, (edges, ranks, inner) = columns[name][:, 0], self._scales[name]
        if core is not None and len(edges) > 2 and len(numbers) == len(target):
            source = pointer(np.ascontiguousarray(numbers, np.float64))
            if core.cr_ranks(source, len(numbers), pointer(edges), len(edges), pointer(target), start, target.shape[1]):
                raise ValueError(f"{NUMBER_WIDTH} columns from {start} on do not fit rows of {target.shape[1]}")
            return
        present = numbers == numbers
        rank = np.where(present, np.interp(numbers, edges, ranks), 0)
        target[:, start] = rank
        target[:, start + 1] = (rank - np.minimum(np.maximum(rank, -inner), inner)) * (2 / (1.5 - inner))
        target[:, start + 2] = present


def _scale(edges: tuple[float, ...]) -> tuple[Array, Array, float]:
    """The edges of a number's buckets, the rank of each, and the rank at which the highest bucket starts."""
    ranks = np.linspace(-1.5, 1.5, len(edges)) if len(edges) > 1 else np.zeros(1)
    return np.array(edges, np.float64), ranks, float(ranks[-2]) if len(edges) > 2 else 0.0
