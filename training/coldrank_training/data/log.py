"""A click log, in memory or on disk."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coldrank.bundle.sample import Sample
from coldrank.events.batch import Events
from coldrank.features.table import Table
from coldrank.features.values import Array
from coldrank_training.data.spill import SpilledArray, SpillFile


@dataclass(frozen=True)
class _Piece:
    columns: dict[str, SpilledArray]
    labels: SpilledArray
    times: SpilledArray | None
    teacher: SpilledArray | None
    clicks: int

    @classmethod
    def of(cls, log: Events, spill: SpillFile) -> "_Piece":
        times, teacher = (None if array is None else spill.keep(array) for array in (log.times, log.teacher))
        columns = {name: spill.keep(column) for name, column in log.columns.items()}
        return cls(columns, spill.keep(log.labels), times, teacher, int(np.count_nonzero(log.labels)))

    def read(self, start: int, stop: int) -> Events:
        times, teacher = (None if each is None else each.read(start, stop) for each in (self.times, self.teacher))
        columns = {name: column.read(start, stop) for name, column in self.columns.items()}
        return Events.of(columns, self.labels.read(start, stop), time=times, teacher=teacher)


class StoredLog:
    """A log of any length, on disk. Iterating gives it in *parts* of `part_rows`, however its files were cut."""

    part_rows = 250_000

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self._pieces = pieces
        self._starts = np.cumsum([0, *(piece.labels.shape[0] for piece in pieces)])
        self.clicks = sum(piece.clicks for piece in pieces)

    @classmethod
    def of(cls, batches: Iterable[Events]) -> "StoredLog":
        spill = SpillFile()
        return cls([_Piece.of(batch, spill) for batch in batches])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[Events]:
        return (self.read(start, start + self.part_rows) for start in range(0, len(self), self.part_rows))

    def read(self, start: int = 0, stop: int | None = None) -> Events:
        stop = len(self) if stop is None else min(stop, len(self))
        touched = range(np.searchsorted(self._starts, start, "right") - 1, np.searchsorted(self._starts, stop))
        bounds = (np.clip([start, stop], *self._starts[at : at + 2]) - self._starts[at] for at in touched)
        return Events.stack([self._pieces[at].read(*rows.tolist()) for at, rows in zip(touched, bounds, strict=True)])

    def only(self, names: Collection[str]) -> "StoredLog":
        """The same rows with just these columns, which is quicker to read."""
        return StoredLog([replace(each, columns={name: each.columns[name] for name in names}) for each in self._pieces])

    def draw(self, most: int, random: np.random.Generator, parts: int | None = None) -> Events:
        """Up to `most` random rows, in the log's order. With `parts`, they come from only so many random parts."""
        starts = np.sort(random.permutation(np.arange(0, len(self), self.part_rows))[:parts])
        sizes = np.minimum(self.part_rows, len(self) - starts)
        counts = np.diff(np.r_[0, sizes.cumsum()] * min(most, sizes.sum()) // sizes.sum())
        return Events.stack(
            [
                self.read(start, start + size).take(np.sort(random.choice(size, count, replace=False)))
                for start, size, count in zip(starts, sizes, counts, strict=True)
            ]
        )

    def in_time_order(self) -> Iterator[Events]:
        """Batches of about a part, in stable order of time. Rows that share a time may lie in several."""
        times = self.only(()).draw(100 * len(self) // self.part_rows + 1, np.random.default_rng(0))["time"]
        marks = np.unique(np.sort(times)[100::100])

        def place(part: Events) -> Array:
            """Odd for a time that is a mark, and even for those between."""
            return np.add(*(np.searchsorted(marks, part["time"], side) for side in ("left", "right")))

        for number, period in enumerate(self.dealt(2 * len(marks) + 1, place)):
            for batch in period if number % 2 or not len(period) else [period.read()]:
                yield batch.take(np.argsort(batch["time"], kind="stable"))

    @classmethod
    def chain(cls, logs: Iterable["StoredLog"]) -> "StoredLog":
        """The logs end to end. No row is copied."""
        return cls([piece for log in logs for piece in log._pieces])

    def dealt(self, count: int, place: Callable[[Events], Array]) -> list["StoredLog"]:
        """`count` logs, each with the rows that `place` gives its number, in their order."""
        spill, piles = SpillFile(), [list[_Piece]() for _ in range(count)]
        for part in self:
            places = place(part)
            for number in np.unique(places):
                piles[number].append(_Piece.of(part.take(np.flatnonzero(places == number)), spill))
        return [StoredLog(pile) for pile in piles]


@dataclass(frozen=True)
class Dataset:
    train: StoredLog
    valid: Events
    test: Events | None
    users: Table  # every id of the side table and of the logs; a log's column holds the id's latest value
    items: Table
    sample: Sample
    every_row: StoredLog  # training, validation and test rows, whole, but for a file that was given as `test`
    trained_items: Table  # `items` as it would be without the test rows
    notes: tuple[str, ...] = ()  # for the user
