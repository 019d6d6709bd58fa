"""A click log on disk, and the dataset that is cut from it."""

import mmap
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import pyarrow as pa

from coldrank.bundle.sample import Sample
from coldrank.errors import DiskError
from coldrank.events.batch import FACTS, Events
from coldrank.features.table import Table
from coldrank.features.values import Array, with_width
from coldrank_training.data.database import database

_SORT_MEMORY = "600MB"  # less than for reading, since the sorted rows are used while DuckDB holds it


def _flat(events: Events, places: dict[str, str]) -> pa.Table:
    """The events' facts, and each of their columns under its name in `places`, which is safe in SQL."""
    table = events.without_values().table
    for name, column in events.columns.items():
        cells, width = pa.array(column.ravel()), column.shape[1]
        table = table.append_column(
            places[name], pa.FixedSizeListArray.from_arrays(cells, width) if width > 1 else cells
        )
    return table


def _copied(table: pa.Table, places: dict[str, str]) -> Events:
    """The inverse of `_flat`, for the columns in `places`. It shares no memory with the table."""
    facts = {name: pa.concat_arrays(table[name].chunks) for name in table.column_names if name in FACTS}
    columns = {}
    for name, place in places.items():
        cells = [each.flatten() if pa.types.is_nested(each.type) else each for each in table[place].chunks]
        columns[name] = np.concatenate(cells).reshape(len(table), -1)
    return Events(pa.table(facts), columns)


class _Spool:
    """Arrow IPC streams in a temporary file with no name, which goes with its process however that ends."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(prefix="coldrank-")  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)

    def keep(self, events: Events) -> "_Batch":
        places = {name: f"c{at}" for at, name in enumerate(events.columns)}
        table, start = _flat(events, places), self.file.seek(-self.file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
        try:
            with pa.ipc.new_stream(self.file, table.schema) as writer:
                writer.write_table(table)
            self.file.flush()
        except OSError as error:
            raise DiskError(
                f"cannot set the log's rows aside in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a disk with more room"
            ) from error
        return _Batch(self, start, self.file.tell() - start, places, len(events), int(events["label"].sum()))


@dataclass(frozen=True)
class _Batch:
    spool: _Spool
    offset: int
    size: int
    places: dict[str, str]
    rows: int
    clicks: int

    def read(self, start: int = 0, stop: int | None = None) -> Events:
        """The file is mapped only while the rows are copied, so it costs no resident memory."""
        mapped = mmap.mmap(self.spool.file.fileno(), self.size, access=mmap.ACCESS_READ, offset=self.offset)
        return _copied(pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()[start:stop], self.places)


class StoredLog:
    """Events of any number, on disk and without their raw values. Iterating gives them in *parts* of `part_rows`."""

    part_rows = 250_000

    def __init__(self, batches: Sequence[_Batch]) -> None:
        self._batches = batches
        self._starts = np.cumsum([0, *(batch.rows for batch in batches)])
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

    def only(self, names: Collection[str]) -> "StoredLog":
        """The same rows with just these columns, which is quicker to read."""
        return StoredLog([replace(each, places={name: each.places[name] for name in names}) for each in self._batches])

    def where(self, kept: Array) -> "StoredLog":
        """The rows of a mask. A batch that is kept whole is not copied."""
        spool, masks = _Spool(), zip(self._batches, np.split(kept, self._starts[1:-1]), strict=True)
        return StoredLog(
            [each if mask.all() else spool.keep(each.read().take(mask)) for each, mask in masks if mask.any()]
        )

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
        """Parts in stable order of time, or as they are if they have none. Rows of one time may lie in several."""
        latest = np.iinfo(np.int64).min
        for part in self.only(()):
            if part.times is not None:
                if part.times[0] < latest or (part.times[1:] < part.times[:-1]).any():
                    return self._sorted()
                latest = part.times[-1]
        return iter(self)

    def _sorted(self) -> Iterator[Events]:
        first = Events.stack([batch.read(0, 1) for batch in self._batches])  # has every column at its full width
        places = self._batches[0].places

        def numbered(part: Events, start: int) -> pa.Table:
            columns = {name: with_width(part.columns[name], each.shape[1]) for name, each in first.columns.items()}
            table = _flat(Events(part.table.select(first.table.column_names), columns), places)
            return table.append_column("row", pa.array(np.arange(start, start + len(part))))

        tables = (numbered(part, number * self.part_rows) for number, part in enumerate(self))
        batches = (batch for table in tables for batch in table.to_batches())
        with database(_SORT_MEMORY) as (db, _):
            rows = db.from_arrow(pa.RecordBatchReader.from_batches(numbered(first, 0).schema, batches))
            for batch in rows.order("time, row").to_arrow_reader(self.part_rows):
                yield _copied(pa.table(batch), places)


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
