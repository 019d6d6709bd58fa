"""Cutting one log into training, validation and test rows."""

from collections.abc import Sequence

import numpy as np

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank_training.data.log import StoredLog

CUTS = (0.8, 0.9)  # the shares of a log at which its validation rows and its test rows start
_SEED = 0  # not train.seed, so that runs with different seeds are judged on the same rows
_EXACT_ROWS = 2_000_000  # in a longer log, the cuts are placed by a sample


def _order(part: Events, random: np.random.Generator) -> Array:
    return random.permutation(len(part)) / len(part) if part.times is None else part.times


def split_numbers(log: StoredLog, cuts: Sequence[float], where: str) -> Array:
    """int8 [n]: the split of each row, when the log is cut at these shares of its rows, by time or else at random."""
    random, stride = np.random.default_rng(_SEED), len(log) // _EXACT_ROWS + 1
    orders = np.concatenate([_order(part, random)[::stride].copy() for part in log.only(())])
    moments, counts = np.unique(orders, return_counts=True)
    timed = orders.dtype.kind == "i"
    if len(moments) <= len(cuts):
        what = "distinct times" if timed else "rows"
        raise DataError(
            f"{where}: has too few {what} ({len(moments)}) to split, so a split would be empty. "
            "Give data.valid, or a longer log" + ", or leave out data.time" * timed
        )
    ends, again = moments[_last_moments(counts, cuts)], np.random.default_rng(_SEED)
    return np.concatenate([np.searchsorted(ends, _order(part, again)).astype(np.int8) for part in log.only(())])


def _last_moments(counts: Array, cuts: Sequence[float]) -> list[int]:
    """The moment that ends each split but the last: the nearest to its share that leaves none empty."""
    shares = np.cumsum(counts) / counts.sum()
    ends = [-1]
    for number, cut in enumerate(cuts):
        nearest = int(np.abs(shares - cut).argmin())
        ends.append(min(max(nearest, ends[-1] + 1), len(counts) - 1 - (len(cuts) - number)))
    return ends[1:]
