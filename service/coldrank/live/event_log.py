"""The event log: batches of feedback in the order of their arrival, each stored as compressed Arrow IPC."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

import numpy as np
import pyarrow as pa

from coldrank.bundle.origin import Origin
from coldrank.errors import StoreError, shown
from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank.live import frames
from coldrank.live.rows import migrated_at
from coldrank.live.store import Batch, Store
from coldrank.migrations.events import is_version_1, read_version_1
from coldrank.spec import Spec

_GATHERED = 20_000  # events
LABEL = "label"  # the record with the name of the label that the events are about
DELETED = "deleted"  # and the one with the position of the last deletion of a user
NEWEST = "newest"  # and the one with the time of the newest event, in microseconds
_SPEC = "spec"  # and the one with the spec of the model that was last written through
_POSITIVES = b"\xff"  # in place of a label's name, which it cannot be since it is not UTF-8


def label_record(spec: Spec) -> bytes:
    return spec.data.label.encode() if spec.data.label else _POSITIVES


def label_of(store: Store, default: str) -> str | None:
    """None if every event is a positive. State format 1 did not name its label, which then goes by `default`."""
    stored = store.record(LABEL)
    return None if stored == _POSITIVES else stored.decode() if stored else default


def check_label(store: Store, spec: Spec) -> None:
    """Counters, histories and events all count one outcome, and would mislead a model of another."""
    if not spec.data.label and migrated_at(store) and not store.record(LABEL) and next(store.batches(0), None):
        raise StoreError("--state holds feedback about a label, and this model has none. Give it a state of its own")
    if not (stored := store.record(LABEL)) or stored == label_record(spec):
        return
    held = "in which every event is a positive" if stored == _POSITIVES else f"about the label {shown(stored.decode())}"
    wanted = f"predicts {shown(spec.data.label)}" if spec.data.label else "has no label"
    advice = " or, if the two are one outcome, use one name" if spec.data.label and stored != _POSITIVES else ""
    raise StoreError(f"--state holds feedback {held}, and this model {wanted}. Give it a state of its own{advice}")


def note_spec(store: Store, spec: Spec) -> None:
    """The events do not say which of their columns are the ids and the time, and `events export` has to know."""
    if store.record(_SPEC) != (body := spec.model_dump_json().encode()):
        with store.exclusive():
            store.keep({_SPEC: body})


def served_spec(store: Store) -> Spec | None:
    return Spec.model_validate_json(body) if (body := store.record(_SPEC)) else None


def newest_time(store: Store, *others: int | None) -> int | None:
    """The latest of these times and that of the newest event that the store ever took."""
    times = (int(stored) if (stored := store.record(NEWEST)) else None, *others)
    return max((time for time in times if time is not None), default=None)


def counted_times(events: Events) -> Array:
    """No impression was shown after it arrived, so a client whose clock is ahead cannot move the server's."""
    arrivals = np.rint((events["arrived"] - events["delay"]) * 1e6).astype(np.int64)
    return np.asarray(np.minimum(events["time"], arrivals))


def arrival_at(store: Store, position: int) -> float | None:
    """When the event at this position arrived, if there is one and it has not expired."""
    batch = next(store.batches(position - 1), None)
    return batch.arrived if batch and batch.start < position else None


def follows(origin: Origin, store: Store) -> bool:
    """Whether the store has the writes that a model has learned. One that was restored from a backup may not, even
    after new writes have taken it past the model's position."""
    if (position := origin.position_in(store.id)) > store.head():
        return False
    if not position or origin.arrived is None:
        return True
    oldest = next(store.batches(0), None)
    return oldest is None or oldest.start >= position or arrival_at(store, position) == origin.arrived


def last_deletion(store: Store) -> int:
    return int(store.record(DELETED) or 0)


def to_bytes(table: pa.Table) -> bytes:
    """The whole stream is compressed, since for a few events its schema is most of it."""
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "zstd") as stream, pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def from_bytes(payload: bytes) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(pa.input_stream(pa.py_buffer(payload), "zstd").read(), options=options).read_all()


def payload_of(events: Events) -> bytes:
    encode = frames.to_frames if len(events) > frames.ROWS else to_bytes
    return encode(events.to_arrow())


def batch_of(events: Events, now: float) -> Batch:
    return Batch(int(events["position"][-1]), len(events), now, payload_of(events))


def _table_of(batch: Batch, rows: Array | None = None) -> pa.Table:
    if frames.has_frames(batch.payload):
        return frames.read_frames(batch.payload, rows)
    table = read_version_1(batch.payload).to_arrow() if is_version_1(batch.payload) else from_bytes(batch.payload)
    return table if rows is None else table.take(rows)


def events_of(batch: Batch) -> Events:
    return Events.from_arrow(_table_of(batch))


def _gathered(tables: Iterable[pa.Table]) -> Iterator[Events]:
    """Neighbours of one schema together, since most of the cost of a short batch does not depend on its length."""
    alike: list[pa.Table] = []
    rows = 0
    for table in tables:
        if alike and (rows >= _GATHERED or not table.schema.equals(alike[0].schema, check_metadata=True)):
            yield Events.from_arrow(pa.concat_tables(alike).combine_chunks())
            alike, rows = [], 0
        alike.append(table)
        rows += max(len(table), _GATHERED // 200)
    if alike:
        yield Events.from_arrow(pa.concat_tables(alike).combine_chunks())


def events_between(store: Store, after: int, until: int) -> Iterator[Events]:
    """In order, the events after one position and up to another."""
    batches = takewhile(lambda batch: batch.start < until, store.batches(after) if after < until else ())
    return _gathered(_table_of(batch)[max(after - batch.start, 0) : until - batch.start] for batch in batches)


def events_at(store: Store, positions: list[int]) -> Iterator[Events]:
    """In order, the events at these positions, which have not expired."""

    def rows() -> Iterator[pa.Table]:
        waiting = np.sort(positions)
        while len(waiting):
            batch = next(store.batches(int(waiting[0]) - 1))
            yield _table_of(batch, waiting[waiting <= batch.end] - batch.start - 1)
            waiting = waiting[waiting > batch.end]

    return _gathered(rows())
