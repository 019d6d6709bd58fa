"""The best k of a request's candidates."""

import numpy as np

from coldrank.features.values import Array
from coldrank.native.library import core, ffi


def best_first(values: Array, count: int) -> Array:
    """The positions of the `count` largest values. Equal values keep their order."""
    if core is None:
        return np.argsort(-values, kind="stable")[:count]
    positions = np.empty(min(count, len(values)), np.int64)
    doubles = ffi.from_buffer("double[]", np.ascontiguousarray(values, np.float64))
    if core.cr_top_k(doubles, len(doubles), ffi.from_buffer("int64_t[]", positions), len(positions)):
        raise MemoryError
    return positions
