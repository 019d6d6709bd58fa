"""Events that are handed out as their time comes."""

from collections.abc import Iterable, Iterator

import numpy as np

from coldrank.events.batch import Events


class Queue:
    """`events` come in order of time."""

    def __init__(self, events: Iterable[Events]) -> None:
        self._events = iter(events)
        self._waiting = next(self._events, None)

    def before(self, moment: int) -> Iterator[Events]:
        """Those of a smaller time that have not been handed out yet. No batch is empty."""
        while (waiting := self._waiting) is not None:
            count = int(np.searchsorted(waiting["time"], moment))
            self._waiting = waiting.take(slice(count, None)) if count < len(waiting) else next(self._events, None)
            if count:
                yield waiting.take(slice(count))
            if count < len(waiting):
                return
