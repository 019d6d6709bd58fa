"""A log's events as the feedback that a server would have got."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank_training.data.log import StoredLog
from coldrank_training.examples.replay import Replay, as_seen

_STEPS = 10_000  # in which a long log is fed back


@dataclass(frozen=True)
class Feedback:
    snapshot: FeatureSnapshot
    log: StoredLog  # in order of time
    delay: int  # in microseconds. An event counts once it is older than this

    @classmethod
    def of(cls, snapshot: FeatureSnapshot, log: StoredLog, delay_seconds: float) -> Self:
        return cls(snapshot, StoredLog.of(log.in_time_order()), round(delay_seconds * 1e6))

    def _events(self, log: StoredLog) -> Iterator[Events]:
        """Rows from the time of the training log are not fed back, since the snapshot may have counted them."""
        trained_to = self.snapshot.origin.last_time
        for part in log:
            yield part.take(part.views & (np.True_ if trained_to is None else part["time"] > trained_to))

    def of_items(self) -> Iterator[Events]:
        """The events, with no column but the item's id."""
        return self._events(self.log.only(list(filter(None, [self.snapshot.spec.data.item_id]))))

    def replay(self) -> Replay[FeatureSnapshot]:
        return Replay(self.snapshot, self._events(self.log))

    def as_seen(self, parts: Iterator[Events]) -> StoredLog:
        """The log's rows, each with the features that the server would have had for it. Their order changes."""
        return as_seen(self.replay(), parts, lambda _: self.delay, len(self.log) // _STEPS + 1)
