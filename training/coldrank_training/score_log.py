"""Scoring every row of a table, of any length."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from coldrank.bundle.bundle import Bundle
from coldrank.errors import SpecError, StoreError
from coldrank.events.batch import Events
from coldrank.s3 import S3Path, described, is_s3
from coldrank.spec import Spec
from coldrank_training.data.files import Source
from coldrank_training.data.log import StoredLog
from coldrank_training.data.log_reader import joined_batches, sides_of
from coldrank_training.data.paths import find_files
from coldrank_training.data.sheet import Sheet, folded
from coldrank_training.evaluation.rows import numbered, scores_of
from coldrank_training.examples.feedback import Feedback

_INTEGER = r"(0|-?[1-9]\d{0,17})(\.0+)?"
_JSON = {".json", ".jsonl", ".ndjson"}


def score_names(spec: Spec) -> dict[str, int]:
    """The columns that hold scores, each with the number of its label."""
    labels = spec.data.labels
    return {"score": 0} | {f"score_{label}": at for at, label in enumerate(labels) if len(labels) > 1}


@contextmanager
def scored_table(
    bundle: Bundle, pattern: str, keep: Sequence[str] = (), delay_seconds: float | None = None
) -> Iterator[pa.RecordBatchReader]:
    """The log's ids, the columns in `keep`, and the scores, in the order of the log's rows."""
    data, names = bundle.spec.data, score_names(bundle.spec)
    ids = [name for name in (data.request_id, data.user_id, data.item_id) if name]
    wanted = list({folded(name): name for name in (*ids, *keep)}.values())
    if taken := names.keys() & wanted:
        raise SpecError(f"the column {min(taken)!r} cannot be kept, since the scores go by that name; rename it")
    source = _source(bundle, pattern)
    with TemporaryDirectory(prefix="coldrank-") as scratch:
        copies, has_time = _copy(source, wanted, keep, data.time, Path(scratch))
        scores = _scores(bundle, source, has_time, delay_seconds)
        types = _types([pq.read_schema(file) for file in copies], wanted)
        schema = pa.schema(types | dict.fromkeys(names, pa.float32()))

        def batches() -> Iterator[pa.RecordBatch]:
            done = 0
            for table in map(pq.read_table, copies):
                own = scores.read(done, done := done + len(table)).columns["scores"]
                kept = {name: table[name] if name in table.column_names else pa.nulls(len(table)) for name in types}
                yield from pa.table(kept | {name: own[:, at] for name, at in names.items()}).cast(schema).to_batches()

        yield pa.RecordBatchReader.from_batches(schema, batches())


def write_scores(
    bundle: Bundle, pattern: str, output: Path, keep: Sequence[str] = (), delay_seconds: float | None = None
) -> None:
    """An earlier `output` stays until the new one is whole."""
    if output.suffix.lower() not in (".parquet", ".pq") or output.is_dir():
        raise SpecError(f"{output}: the scores are written as one Parquet file, so name one such as scores.parquet")
    earlier = find_files(Path(), str(output)) if is_s3(output) else [output] * output.exists()
    if any(file.samefile(part) for file in earlier for part in _source(bundle, pattern).files()):
        raise SpecError(f"{described(output)} is part of the log that is to be scored; write the scores somewhere else")
    if is_s3(output):
        with TemporaryDirectory(prefix="coldrank-") as scratch:
            write_scores(bundle, pattern, local := Path(scratch, output.name), keep, delay_seconds)
            return S3Path.parse(output).upload(local)
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file, scored_table(bundle, pattern, keep, delay_seconds) as batches:
            with pq.ParquetWriter(file, batches.schema) as writer:
                for batch in batches:
                    writer.write(batch)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(output)
    except OSError as error:
        raise StoreError(f"cannot write {output}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _source(bundle: Bundle, pattern: str) -> Source:
    """The header of a text file is found by a column that even a log without labels has."""
    spec, stored = bundle.spec, bundle.snapshot.users.columns
    key = spec.data.item_id or next(name for name in spec.columns() if name not in stored)
    return replace(Source.log(spec.data, Path(), pattern), key=key)


def _copy(
    source: Source, wanted: list[str], needed: Sequence[str], time: str | None, folder: Path
) -> tuple[list[Path], bool]:
    """Sets aside the `wanted` columns that the log has, a file per batch. Also says whether it has a `time` column."""
    files, has_time = list[Path](), False
    for sheet in source.sheets(wanted, needed):
        has_time |= bool(time and sheet.matches(time))
        cells = {name: _as_written(sheet, name) for name in wanted if sheet.matches(name)}
        for rows in sheet.batches():
            files.append(folder / str(len(files)))
            columns = {name: sheet.fetch(cell, rows) for name, cell in cells.items()}
            pq.write_table(pa.table(columns | {"score": pa.nulls(len(rows))}), files[-1])  # never without a column
    return files, has_time


def _as_written(sheet: Sheet, name: str) -> str:
    """A text file has no types, so its columns of plain integers become integers, and the others stay text."""
    is_text = sheet.format.delimiter or _JSON.intersection(map(str.lower, sheet.file.suffixes))
    is_whole = is_text and sheet.every_value(name, _INTEGER)
    return f"split_part({sheet.text(name)}, '.', 1)::BIGINT" if is_whole else sheet.require(name)


def _types(schemas: list[pa.Schema], wanted: list[str]) -> dict[str, pa.DataType]:
    """Of the columns that some file has. One whose type varies between the files becomes text."""
    found = {name: {each.field(name).type for each in schemas if name in each.names} for name in wanted}
    return {name: types.pop() if len(types) == 1 else pa.string() for name, types in found.items() if types}


def _scores(bundle: Bundle, source: Source, has_time: bool, delay_seconds: float | None) -> StoredLog:
    """In the column `scores`, [n, labels], and in the log's order. Only a replay reads the main label."""
    spec, snapshot = bundle.spec, bundle.snapshot
    unread: dict[str, object] = {"labels": spec.data.labels[:1], "position": None}
    if delay_seconds is None:
        unread |= {"labels": (), "request_id": None, "time": spec.data.time if has_time else None}
    spec = spec.model_copy(update={"data": spec.data.model_copy(update=unread)})
    parts = numbered(joined_batches(source, spec, sides_of(spec, snapshot.users, snapshot.items)))
    if delay_seconds is not None:
        fed = Feedback.of(snapshot, StoredLog.of(parts), delay_seconds)
        parts = iter(fed.as_seen(iter(fed.log)))

    def scored(part: Events) -> Events:
        scores = scores_of(bundle, part).reshape(len(part), -1)
        return Events.of({"scores": scores}, np.zeros(len(part)), time=part["position"])

    log = StoredLog.of(map(scored, parts))
    return log if delay_seconds is None else StoredLog.of(log.in_time_order())
