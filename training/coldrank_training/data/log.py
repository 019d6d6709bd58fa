"""A click log on disk, and the dataset that is cut from it."""

import mmap
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np
import pyarrow as pa

from coldrank.bundle.attributes import Attributes
from coldrank.bundle.origin import Origin
from coldrank.bundle.sample import Sample
from coldrank.errors import DiskError
from coldrank.events.batch import FACTS, Events
from coldrank.features.table import Table
from coldrank.features.values import Array
from coldrank_training.data.database import database

_PART_BYTES = 128 << 20  # of one column, such as a vector that each row has for itself
_SORT_MEMORY = "400MB"  # less than for reading, since the sorted rows are used while DuckDB holds it


def _by_time(events: Events) -> Events:
    return events.take(np.argsort(events["time"], kind="stable"))


class _Spool:
    """Arrow IPC streams in a temporary file with no name, which goes with its process however that ends."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(prefix="coldrank-")  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)

    def keep(self, events: Events) -> "_Batch":
        table = events.without_values().to_arrow()
        start = self.file.seek(-self.file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
        try:
            with pa.ipc.new_stream(self.file, table.schema) as writer:
                writer.write_table(table.combine_chunks())
            self.file.flush()
        except OSError as error:
            raise DiskError(
                f"cannot set the log's rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a disk with more room"
            ) from error
        counts = len(events), int(events.views.sum()), int(events["label"].sum())
        shapes = {name: (column.shape[1], column[:1].nbytes) for name, column in events.columns.items()}
        return _Batch(self, start, self.file.tell() - start, tuple(shapes), shapes, *counts)


@dataclass(frozen=True)
class _Batch:
    spool: _Spool
    offset: int
    size: int
    names: tuple[str, ...]  # of the columns to read
    shapes: dict[str, tuple[int, int]]  # of each column's rows: their width, and their bytes
    rows: int
    views: int
    clicks: int

    def read(self, start: int = 0, stop: int | None = None) -> Events:
        """The file is mapped only while the rows are copied, so it costs no resident memory."""
        mapped = mmap.mmap(self.spool.file.fileno(), self.size, access=mmap.ACCESS_READ, offset=self.offset)
        rows = pa.ipc.open_stream(pa.py_buffer(mapped)).read_next_batch()[start:stop]
        facts = {name: pa.concat_arrays([rows[name]]) for name in rows.column_names if name in FACTS}
        cells = {name: np.array(rows["columns"].field(name).flatten()) for name in self.names}
        return Events(pa.table(facts), {name: each.reshape(len(rows), -1) for name, each in cells.items()})


class StoredLog:
    """Events of any number, on disk and without their raw values. Iterating gives them in *parts* of `part_rows`."""

    part_rows = 250_000

    def __init__(self, batches: Sequence[_Batch]) -> None:
        self._batches = batches
        widest = max((batch.shapes[name][1] for batch in batches for name in batch.names), default=0)
        if widest * self.part_rows > _PART_BYTES:
            self.part_rows = _PART_BYTES // widest
        self._starts = np.cumsum([0, *(batch.rows for batch in batches)])
        self.views = sum(batch.views for batch in batches)
        self.clicks = sum(batch.clicks for batch in batches)

    @classmethod
    def of(cls, batches: Iterable[Events]) -> "StoredLog":
        return cls(list(map(_Spool().keep, filter(len, batches))))

    @classmethod
    def chain(cls, logs: Iterable["StoredLog"]) -> "StoredLog":
        """The logs end to end. No row is copied."""
        return cls([batch for log in logs for batch in log._batches])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[Events]:
        return (self.read(start, start + self.part_rows) for start in range(0, len(self), self.part_rows))

    def read(self, start: int = 0, stop: int | None = None) -> Events:
        stop = len(self) if stop is None else min(stop, len(self))
        touched = range(np.searchsorted(self._starts, start, "right") - 1, np.searchsorted(self._starts, stop))
        bounds = (np.clip([start, stop], *self._starts[at : at + 2]) - self._starts[at] for at in touched)
        return Events.stack([self._batches[at].read(*rows.tolist()) for at, rows in zip(touched, bounds, strict=True)])

    def widths(self, name: str) -> set[int]:
        """Those that a column has, in any of the batches."""
        return {batch.shapes[name][0] for batch in self._batches}

    def only(self, names: Collection[str]) -> "StoredLog":
        """The same rows with just these columns, which is quicker to read."""
        return StoredLog([replace(each, names=tuple(names)) for each in self._batches])

    def divided(self, numbers: Array, count: int) -> list["StoredLog"]:
        """`count` logs, each with the rows that have its number. A batch that stays whole is not copied."""
        spool, logs = _Spool(), [list[_Batch]() for _ in range(count)]
        for batch, own in zip(self._batches, np.split(numbers, self._starts[1:-1]), strict=True):
            events = batch.read() if np.ptp(own) else None
            for number in np.unique(own):
                logs[number].append(spool.keep(events.take(np.flatnonzero(own == number))) if events else batch)
        return list(map(StoredLog, logs))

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

    def draw_requests(self, about: int) -> Events:
        """The rows of random requests, in the log's order: all the rows, or `about` so many."""
        if len(self) <= about:
            return self.read()
        some = np.concatenate([part["request"][:: len(self) // about].copy() for part in self.only(())])
        last = np.sort(some)[len(some) * about // len(self)]  # the keys are hashes, so the smallest are a random draw
        return Events.stack([part.take(part["request"] <= last) for part in self])

    def shown(self) -> "StoredLog":
        """Without the candidates that were not shown."""
        return self if self.views == len(self) else StoredLog.of(part.take(part.views) for part in self)

    def in_time_order(self) -> Iterator[Events]:
        """Parts in stable order of time, or as they are if they have none. Rows of one time may lie in several."""
        latest = np.iinfo(np.int64).min
        for part in self.only(()):
            if part.times is not None:
                if part.times[0] < latest or (part.times[1:] < part.times[:-1]).any():
                    return self._sorted()
                latest = part.times[-1]
        return iter(self)

    def _sorted(self) -> Iterator[Events]:
        """A merge of sorted runs. DuckDB orders only the times, since whole rows of long lists exhaust its memory."""
        runs = StoredLog.of(map(_by_time, self))
        times = (
            pa.record_batch({"time": run["time"], "run": np.full(len(run), number)})
            for number, run in enumerate(runs.only(()))
        )
        schema, done = pa.schema({"time": pa.int64(), "run": pa.int64()}), runs._starts[:-1]
        with database(_SORT_MEMORY) as (db, _):
            ordered = db.from_arrow(pa.RecordBatchReader.from_batches(schema, times)).order("time, run")
            for batch in ordered.to_arrow_reader(self.part_rows):
                starts, done = done, done + np.bincount(batch["run"], minlength=len(done))
                pieces = [runs.read(start, stop) for start, stop in zip(starts, done, strict=True) if start < stop]
                yield _by_time(Events.stack(pieces))


@dataclass(frozen=True)
class Dataset:
    train: StoredLog
    valid: Events
    test: Events | None
    users: Table  # every id of the side table and of the logs; a log's column holds the id's latest value
    items: Table
    sample: Sample
    every_row: StoredLog  # training, validation and test rows, whole, but for a file that was given as `test`
    held_out: StoredLog  # those of `every_row` that are not training rows
    trained_items: Table  # `items` as it would be without the test rows
    notes: tuple[str, ...] = ()  # for the user
    attributes: Attributes = field(default_factory=Attributes)  # of `items`
    origin: Origin = field(default_factory=Origin)  # the files of `every_row`, and where they end in the event log
    # For a run that starts from an earlier one: the new clicks on its impressions, the users deleted since, and the
    # total that each further label has gained on its impressions.
    late_clicks: StoredLog = field(default_factory=lambda: StoredLog([]))
    deleted_users: Array = field(default_factory=lambda: np.empty(0, np.int64))
    late_labels: Array = field(default_factory=lambda: np.empty(0))
