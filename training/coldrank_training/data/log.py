"""A click log in memory."""

from dataclasses import dataclass

from coldrank.bundle.sample import Sample
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns, take


@dataclass(frozen=True)
class Log:
    """Events, with the side tables joined in."""

    columns: Columns  # the spec's raw user, context and item columns, ids included
    labels: Array  # float32 [n], 0 or 1
    times: Array | None = None  # int64 [n]; only their order matters
    teacher: Array | None = None  # float32 [n]: the probabilities in `train.teacher_column`

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> "Log":
        times, teacher = (None if array is None else array[rows] for array in (self.times, self.teacher))
        return Log(take(self.columns, rows), self.labels[rows], times, teacher)


@dataclass(frozen=True)
class Dataset:
    train: Log
    valid: Log
    test: Log | None
    users: Table  # every id of the side table and of the logs; a log's column holds the id's latest value
    items: Table
    sample: Sample
