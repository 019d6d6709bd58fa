"""Giving the learner's examples their timed features as the server had them when it ranked the items."""

from dataclasses import dataclass, replace

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.values import stack
from coldrank.live.features import LiveFeatures
from coldrank_training.examples.replay import first_times, steps_of

_STEPS, _LONGEST_STEP = 32, 300  # in which the store moves on over some rows, and the rows of one
_MOST_WAITING = 1_000_000  # events. Beyond that, the oldest are counted early
_LONGEST_TRANSIT = 3000  # seconds. A feed that seems later is an old log, or has its times in another zone


def delay_of(events: Events, window: float) -> int:
    """Microseconds from an event until it is counted: it waits for its write to fill, travels, and is then held."""
    shown = events.take(events.views)
    if not len(shown):
        return round(1e6 * window)
    filling = np.median(shown["clock"] - shown["time"] / 1e6)
    transit = np.median(shown["arrived"] - shown["clock"])
    return round(1e6 * (max(float(filling + transit * (transit < _LONGEST_TRANSIT)), 0) + window))


@dataclass(frozen=True)
class LaggingStore:
    """Counters that are behind the learner's own by the feed's delay.

    They are kept only in memory. After a start they are the learner's own, until the feed has gone on by that delay.
    """

    features: LiveFeatures
    waiting: Events | None = None  # known to the learner and not counted here yet, in order of time

    def knowing(self, events: Events) -> "LaggingStore":
        waiting = events if self.waiting is None else Events.stack([self.waiting, events])
        lagging = LaggingStore(self.features, waiting.take(np.argsort(waiting["time"], kind="stable")))
        return lagging._counting(len(waiting) - _MOST_WAITING)

    def _counting(self, count: int) -> "LaggingStore":
        if self.waiting is None or count <= 0:
            return self
        _, features = self.features.with_events(self.waiting.take(slice(count)), with_seen=False)
        return LaggingStore(replace(features, changed_items=()), self.waiting.take(slice(count, None)))

    def _before(self, moment: int) -> "LaggingStore":
        return self if self.waiting is None else self._counting(int(np.searchsorted(self.waiting["time"], moment)))

    def as_seen(self, rows: Events, delay: int) -> tuple[Events, "LaggingStore"]:
        """The rows with their counters and timed features, and this store as the last of them saw it."""
        if not len(rows):
            return rows, self
        known_to = first_times(rows["time"], rows.requests) - delay
        order, lagging, pieces = np.argsort(known_to, kind="stable"), self, []
        size = min(max(len(rows) // _STEPS, 1), _LONGEST_STEP)
        for piece in (order[step] for step in steps_of(known_to[order], size)):
            lagging, some = lagging._before(int(known_to[piece[0]])), rows.take(piece)
            pieces.append(lagging.features.snapshot.completed(some.columns, times=some["time"]))
        places = np.argsort(order)
        return rows.with_columns({name: stack([each[name] for each in pieces])[places] for name in pieces[0]}), lagging

    def merged(self) -> "LaggingStore":
        """The same, without what has piled up since the last merge."""
        return LaggingStore(replace(self.features, snapshot=self.features.snapshot.merged()), self.waiting)
