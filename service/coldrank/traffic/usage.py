"""The requests and the latency of each version that is being compared, summed over all servers in the live state."""

import math
import threading
from collections import Counter
from typing import Literal, NamedTuple

from pydantic import RootModel

from coldrank.bundle.listing import Listing
from coldrank.live.store import Store

_RECORD = "usage"
_KEPT = 32  # stints
_STEP = 1.05  # from one bin of latencies to the next
Role = Literal["split", "shadow", "served"]


class Stint(NamedTuple):
    """A version's time in one role. Beside a shadow, whichever versions are served count as one, with the number 0."""

    role: Role
    number: int
    since: float

    def __str__(self) -> str:
        return f"{self.role} {self.number} {self.since}"


def stint_of(listing: Listing, number: int) -> Stint | None:
    if number in listing.shadows:
        return Stint("shadow", number, listing.shadows[number])
    if listing.split:
        return Stint("split", number, listing.split.since) if number in listing.chosen else None
    return Stint("served", 0, min(listing.shadows.values())) if listing.shadows else None


class Usage(Counter[str]):
    """Counts of `answered`, `failed` and `skipped` requests, and of latencies by the number of their bin.

    A shadow also has the `compared` items at the top of the served replies, and how many of them it `agreed` with.
    """

    def milliseconds(self, quantile: float) -> float | None:
        """Within 2.5%."""
        below = 0
        for step, count in sorted((int(name), count) for name, count in self.items() if name.isdigit()):
            if (below := below + count) >= quantile * self["answered"]:
                return _STEP**step / 1000
        return None


def latency_bin(seconds: float) -> str:
    return str(round(math.log(max(seconds * 1e6, 1), _STEP)))


_Stored = RootModel[dict[str, dict[str, int]]]


def stored_usage(store: Store) -> dict[str, Usage]:
    """By the text of each stint."""
    stored = _Stored.model_validate_json(store.record(_RECORD) or b"{}").root
    return {stint: Usage(counts) for stint, counts in stored.items()}


class UsageLog:
    """What one worker has counted, until `flush` adds it to the state."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._pending: dict[Stint, Usage] = {}

    def add(self, stint: Stint, counts: dict[str, int]) -> None:
        with self._lock:
            self._pending.setdefault(stint, Usage()).update(counts)

    def flush(self) -> None:
        if not self._pending:
            return
        with self._store.exclusive():
            stored = stored_usage(self._store)
            with self._lock:
                pending, self._pending = self._pending, {}
            for stint, counts in pending.items():
                stored[str(stint)] = Usage(stored.pop(str(stint), Usage()) + counts)
            kept = {stint: dict(counts) for stint, counts in list(stored.items())[-_KEPT:]}
            self._store.keep({_RECORD: _Stored(kept).model_dump_json().encode()})
