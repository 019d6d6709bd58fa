"""Cutting one log into training, validation and test rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.values import Array
from coldrank_training.data.log import StoredLog

CUTS = (0.8, 0.9)  # the shares of a log at which its validation rows and its test rows start
_SEED = 0  # not train.seed, so that runs with different seeds are judged on the same rows
_EXACT_ROWS = 2_000_000  # in a longer log, the cuts are placed by a sample


def _order(part: Events, random: np.random.Generator) -> Array:
    """The keys of requests are hashes, so their order is a random one."""
    if part.times is not None:
        return part.times
    return random.permutation(len(part)) / len(part) if part.requests is None else part.requests / 2.0**63


def split_numbers(log: StoredLog, cuts: Sequence[float], where: str) -> Array:
    """int8 [n]: the split of each row, when the log is cut at these shares of its rows, by time or else at random.

    The rows of a request stay together.
    """
    random, stride, facts = np.random.default_rng(_SEED), len(log) // _EXACT_ROWS + 1, log.only(())
    orders = np.concatenate([_order(part, random)[::stride].copy() for part in facts])
    moments, counts = np.unique(orders, return_counts=True)
    timed, has_requests = orders.dtype.kind == "i", facts.read(0, 1).requests is not None
    if len(moments) <= len(cuts):
        what = "distinct times" if timed else "requests" if has_requests else "rows"
        raise DataError(
            f"{where}: has too few {what} ({len(moments)}) to split, so a split would be empty. "
            "Give data.valid, or a longer log" + ", or leave out data.time" * timed
        )
    ends, again = moments[_last_moments(counts, cuts)], np.random.default_rng(_SEED)
    numbers = np.concatenate([np.searchsorted(ends, _order(part, again)).astype(np.int8) for part in facts])
    if timed and has_requests:
        _join_first_rows(facts, numbers)
        if not all((numbers == number).any() for number in range(len(cuts) + 1)):
            raise DataError(
                f"{where}: its latest rows all belong to requests that began earlier, so a split would be empty. "
                "Check that data.request_id names the rows that were shown together, or give data.valid"
            )
    return numbers


def _last_moments(counts: Array, cuts: Sequence[float]) -> list[int]:
    """The moment that ends each split but the last: the nearest to its share that leaves none empty."""
    shares = np.cumsum(counts) / counts.sum()
    ends = [-1]
    for number, cut in enumerate(cuts):
        nearest = int(np.abs(shares - cut).argmin())
        ends.append(min(max(nearest, ends[-1] + 1), len(counts) - 1 - (len(cuts) - number)))
    return ends[1:]


def _join_first_rows(log: StoredLog, numbers: Array) -> None:
    """Gives every row the split of its request's earliest row. Only the held-out requests are kept in memory."""

    def parts() -> Iterator[tuple[Array, Array]]:
        for start, part in zip(range(0, len(log), log.part_rows), log, strict=True):
            yield part["request"], numbers[start : start + len(part)]

    held_out = KeyIndex(np.unique(np.concatenate([np.unique(requests[own > 0]) for requests, own in parts()])))
    earliest = np.append(np.full(len(held_out), numbers.max()), np.int8(0))  # the last stands for all other requests
    for requests, own in parts():
        np.minimum.at(earliest, held_out.find(requests), own)
    for requests, own in parts():
        own[:] = earliest[held_out.find(requests)]
