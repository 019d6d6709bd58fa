"""Writing the event log to a Parquet file, or what is new in it to the next file of a folder."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from coldrank.bundle.folder import sync
from coldrank.errors import DataError, SpecError, StoreError
from coldrank.events.exported import SOURCE, ExportNote
from coldrank.live.bodies import MODEL
from coldrank.live.delays import Feed
from coldrank.live.event_log import LABEL, arrival_at, events_between, served_spec
from coldrank.live.export.rows import ExportRows, Tally
from coldrank.live.export.unnamed import spec_from_events
from coldrank.live.store import Store

_GROUP_ROWS = 200_000  # of a Parquet row group, which is all that is in memory at once


class Export(NamedTuple):
    file: Path | None  # None if a folder had everything already
    note: ExportNote
    tally: Tally


def export_events(store: Store, output: Path) -> Export:
    """Writers are kept out only while it notes where the log ends. What arrives after that is left to the next export.

    A file gets all that the state holds. A folder gets each impression once, when its label has matured.
    """
    to_folder = _is_folder(output)
    folder, previous = (output, _last_export(output, store)) if to_folder else (output.parent, None)
    with store.exclusive():
        head, feed = store.head(), Feed.of(store)
    after, first = previous.until if previous else 0, next(store.batches(0), None)
    if first is None and not to_folder:
        raise DataError("--state holds no feedback, so there is nothing to export")
    spec = served_spec(store) or spec_from_events(store, head)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=folder, prefix=".") as spool:
        rows = ExportRows(spec, store, feed.settled_to(head), spool, with_waiting=not to_folder)
        start, until = None, after
        for events in events_between(store, after, head):
            start, until = int(events["position"][0]) - 1 if start is None else start, int(events["position"][-1])
            rows.add(events)
        note = ExportNote(
            store=store.id,
            after=after,
            start=after if start is None or (after and arrival_at(store, after)) else start,
            until=until,
            arrived=previous.arrived if previous and until == after else arrival_at(store, until),
            written=time.time(),
            deleted_users=rows.deleted_users,
            time=spec.data.time,
            ranked_by=None if MODEL in spec.inputs() else MODEL,
            unnamed_label=None if store.record(LABEL) else spec.data.label,
        )
        if until == after and (previous is None or previous.deleted_users == note.deleted_users):
            return Export(None, note, rows.tally)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(note.written))
        file = folder / f"events-{stamp}-{head}.parquet" if to_folder else output
        with _replacing(file) as draft:
            _write(draft, rows.schema().with_metadata({SOURCE: note.model_dump_json()}), rows.tables())
    return Export(file, note, rows.tally)


def _is_folder(output: Path) -> bool:
    if output.is_dir() or not (output.suffix or output.exists()):
        return True
    if output.suffix.lower() not in (".parquet", ".pq"):
        raise SpecError(f"-o: expected a file named like events.parquet, or a folder; got {output}")
    if output.exists() and ExportNote.of(output) is None:
        raise StoreError(f"{output} exists and is no export of feedback; move it or choose another path")
    return False


def _last_export(folder: Path, store: Store) -> ExportNote | None:
    notes = [note for file in folder.rglob("*.parquet") if (note := ExportNote.of(file)) and note.store == store.id]
    last = max(notes, key=lambda note: (note.until, note.written), default=None)
    if last and last.until:
        oldest = next(store.batches(0), None)
        has_expired = oldest is None or oldest.start >= last.until
        if last.until > store.head() or not (has_expired or arrival_at(store, last.until) == last.arrived):
            raise StoreError(
                f"{folder} has events that --state lacks, so that is an earlier copy. Export it to a new folder"
            )
    return last


@contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    """The draft's name starts with a dot, so a `train` that reads the folder meanwhile passes over it."""
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        sync(draft)
        draft.replace(file)
        sync(file.parent)
    finally:
        draft.unlink(missing_ok=True)


def _write(file: Path, schema: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with pq.ParquetWriter(file, schema, compression="zstd", store_schema=False) as writer:
        writer.add_key_value_metadata(schema.metadata)
        group: list[pa.Table] = []
        for table in tables:
            group.append(table)
            if sum(map(len, group)) >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(group))
                group.clear()
        if group:
            writer.write_table(pa.concat_tables(group))
