"""Cutting a column of numbers that no model has buckets for into a few ranges."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.features.values import Array, BadValue, to_column
from coldrank.kinds.number import bucket_edges
from coldrank_training.data.kinds import NUMBER

RANGES = 10


def as_amounts(values: pa.ChunkedArray) -> Array | None:
    """float64 [n, 1], or None if the raw values are text or codes, such as those with leading zeros."""
    if pa.types.is_string(values.type) and pc.any(pc.match_substring_regex(values, r"^0\d")).as_py():
        return None
    try:
        amounts = to_column(values, NUMBER)
    except BadValue:
        return None
    return None if (np.abs(amounts) > 2**53).any() else amounts


def cuts_of(sample: Array) -> tuple[float, ...]:
    """Round numbers that divide these into about `RANGES` equal parts. A very common value gets a part of its own."""
    sample = sample[np.isfinite(sample)]
    edges = np.array(bucket_edges(sample, RANGES))
    if (sample == edges[-1]).mean() * RANGES <= 1:  # the largest value starts no range, unless it is common
        edges = edges[:-1]
    gaps = np.diff(edges)
    rooms = np.minimum(gaps, np.r_[gaps[1:], np.inf]).tolist()
    return tuple(_rounded_down(edge, room) for edge, room in zip(edges[1:].tolist(), rooms, strict=True))


def _rounded_down(number: float, room: float) -> float:
    """By less than a tenth of `room`."""
    decimals = 1 - math.floor(math.log10(room))
    nearest = round(number, decimals)
    return nearest if nearest <= number else round(nearest - 10.0**-decimals, decimals)
