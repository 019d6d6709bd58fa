"""Times inside the rows of the feature store. A stamp is always positive, so a row of zeros means "never"."""

import numpy as np

from coldrank.features.values import Array

SECOND = 1_000_000
_OFFSET = 2**62


def stamps(times: Array | int) -> Array:
    """int64 [n], or [1] for one time, from microseconds since 1970."""
    return np.asarray(np.array(times, np.int64, ndmin=1) + _OFFSET)
