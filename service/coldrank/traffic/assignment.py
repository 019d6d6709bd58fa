"""Which version of a split a user gets. It follows from their id and the split alone, so all servers agree."""

import math
import struct

from xxhash import xxh3_64_intdigest

from coldrank.bundle.listing import Split

_KEY = struct.Struct("<q")


class Assignment:
    """Weighted rendezvous hashing: each version draws a waiting time for the user, and the shortest wins.

    Raising one version's share only brings it more users, and takes none away. A split of other versions draws afresh,
    so what one comparison did to its users does not tilt the next.
    """

    def __init__(self, split: Split) -> None:
        numbers = [arm.number for arm in split.arms]
        self._draws = [(xxh3_64_intdigest(f"{arm.number} of {numbers}".encode()), arm.share) for arm in split.arms]

    def __call__(self, user: int) -> int:
        """The position in the split of the version for the key of a user's id."""
        key = _KEY.pack(user)
        times = [-math.log((xxh3_64_intdigest(key, seed) + 1) / 2**64) / share for seed, share in self._draws]
        return times.index(min(times))
