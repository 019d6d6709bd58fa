"""The timed features of recent examples, kept for the labels that are still to come."""

from collections import deque

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.layers import merged
from coldrank.features.table import Table
from coldrank.features.values import Array
from coldrank.live.outcomes import before

_MOST = 1_000_000  # examples
_LEAST = 20_000  # examples in a table before the next is begun, since a late label is looked for in every table


class Remembered:
    """By the time that a purchase comes, its own click has moved the timed features. A correction for it has to be made
    with the values that the impression was learned with. They are kept only in memory."""

    def __init__(self) -> None:
        self._tables: deque[Table] = deque()

    def add(self, examples: Events, encoder: Encoder) -> None:
        """Only those that can get a further label: if each comes after another, the clicked ones."""
        if not (further := encoder.spec.data.further_labels):
            return
        kept = examples.take(examples["label"] | (not all(each.after for each in further.values())))
        stored = {*encoder.spec.inputs(), *encoder.spec.data.outcomes, *map(before, further)}  # a late row has these
        columns = {name: each for name, each in kept.columns.items() if name not in stored}
        if not len(kept):
            return
        table = Table(KeyIndex(_keys(kept)), columns)
        if self._tables and len(self._tables[-1]) < _LEAST:
            table = merged(self._tables.pop(), table)
        self._tables.append(table)
        while sum(map(len, self._tables)) > _MOST:
            self._tables.popleft()

    def as_learned(self, late: Events) -> Events | None:
        """Those of some late-label rows whose impression is remembered, with its counters and timed features."""
        keys, parts = _keys(late), []
        for table in self._tables if len(late) else ():
            if (found := (rows := table.index.find(keys)) >= 0).any():
                part = late.take(found)
                parts.append(part.with_columns(part.columns | {n: c[rows[found]] for n, c in table.columns.items()}))
        return Events.stack(parts) if parts else None


def _keys(events: Events) -> Array:
    return np.asarray(events.draws(seed=2).view(np.int64))
