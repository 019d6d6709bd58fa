"""The event log: batches of feedback in the order of their arrival, each stored as compressed Arrow IPC."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from coldrank.errors import StoreError, shown
from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank.live.store import Batch, Store
from coldrank.migrations.events import is_version_1, read_version_1
from coldrank.spec import Spec

LABEL = "label"  # the record with the name of the label that the events are about
DELETED = "deleted"  # and the one with the position of the last deletion of a user


def check_label(store: Store, spec: Spec) -> None:
    """Counters, histories and events all count one outcome, and would mislead a model of another."""
    if (stored := store.record(LABEL)) and stored.decode() != spec.data.label:
        raise StoreError(
            f"--state holds feedback about the label {shown(stored.decode())}, and this model predicts "
            f"{shown(spec.data.label)}. Give it a state of its own or, if the two are one outcome, use one name"
        )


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


def batch_of(events: Events, now: float) -> Batch:
    return Batch(int(events["position"][-1]), len(events), now, to_bytes(events.to_arrow()))


def events_of(batch: Batch) -> Events:
    if is_version_1(batch.payload):
        return read_version_1(batch.payload)
    return Events.from_arrow(from_bytes(batch.payload))


def events_between(store: Store, after: int, until: int) -> Iterator[Events]:
    """Write by write, the events after one position and up to another."""
    for batch in store.batches(after) if after < until else ():
        start = batch.end - batch.size
        if start >= until:
            return
        yield events_of(batch).take(slice(max(after - start, 0), until - start))


def events_at(store: Store, positions: Array) -> Iterator[Events]:
    """Write by write, the events at these positions, which have not expired."""
    positions = np.sort(positions)
    while len(positions):
        batch = next(store.batches(int(positions[0]) - 1))
        yield events_of(batch).take(positions[positions <= batch.end] - (batch.end - batch.size) - 1)
        positions = positions[positions > batch.end]
