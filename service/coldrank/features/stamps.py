"""Times inside the rows of the feature store. A stamp is always positive, so a row of zeros means "never"."""

from typing import TypeVar

from coldrank.features.values import Array

SECOND = 1_000_000
_OFFSET = 2**62
_Times = TypeVar("_Times", Array, int)


def stamps(times: _Times) -> _Times:
    """From microseconds since 1970, as one number or as int64."""
    return times + _OFFSET
