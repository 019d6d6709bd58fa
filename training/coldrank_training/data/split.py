"""Cutting one log into training, validation and test rows."""

from collections.abc import Sequence

import numpy as np

from coldrank.errors import DataError
from coldrank.features.values import Array
from coldrank_training.data.log import Log

_SEED = 0  # not train.seed, so that runs with different seeds are judged on the same rows


def split(log: Log, cuts: Sequence[float], where: str) -> list[Log]:
    """The parts between these shares of the log, by time or else at random. Each keeps the log's row order."""
    order = np.random.default_rng(_SEED).permutation(len(log)) if log.times is None else log.times
    moments, counts = np.unique(order, return_counts=True)
    if len(moments) <= len(cuts):
        what = "rows" if log.times is None else "distinct times"
        raise DataError(
            f"{where}: has too few {what} ({len(moments)}) to split, so a split would be empty. "
            "Give data.valid, or a longer log" + ("" if log.times is None else ", or leave out data.time")
        )
    part = np.searchsorted(moments[_last_moments(counts, cuts)], order)
    return [log.take(np.flatnonzero(part == number)) for number in range(len(cuts) + 1)]


def _last_moments(counts: Array, cuts: Sequence[float]) -> list[int]:
    """The moment that ends each part but the last: the nearest to its share that leaves no part empty."""
    shares = np.cumsum(counts) / counts.sum()
    ends = [-1]
    for number, cut in enumerate(cuts):
        nearest = int(np.abs(shares - cut).argmin())
        ends.append(min(max(nearest, ends[-1] + 1), len(counts) - 1 - (len(cuts) - number)))
    return ends[1:]
