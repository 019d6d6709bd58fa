"""Data frames as files, so that one reader serves both."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from coldrank.arrays import Frame, as_written, is_frame, record_batches
from coldrank.errors import DataError, SpecError

AnyPath = str | os.PathLike[str]
Rows = Frame | AnyPath


@contextmanager
def as_files(tables: Mapping[str, Rows]) -> Iterator[dict[str, str]]:
    """The path of each table, by its name. A frame's file lasts for the block, whose errors name the frame instead."""
    with TemporaryDirectory(prefix="coldrank-") as scratch:
        files = {name: Path(scratch, f"frame-{name}.parquet") for name, table in tables.items() if is_frame(table)}

        def renamed(message: str) -> str:
            for name, file in files.items():
                message = message.replace(str(file), title(name)).replace(file.name, title(name))
            return message

        paths = {
            name: _write(name, table, files[name]) if name in files else _path(name, table)
            for name, table in tables.items()
        }
        try:
            yield paths
        except (DataError, SpecError) as error:
            error.args = (renamed(str(error)),)
            raise


def title(name: str) -> str:
    return f"the {name} data frame"


def _path(name: str, table: object) -> str:
    if not isinstance(table, str | os.PathLike):
        hint = "; call collect() on it first" if hasattr(table, "collect") else ""
        raise DataError(f"{name}: expected a data frame or a path, got a {type(table).__name__}{hint}")
    return str(os.fspath(table))


def _write(name: str, frame: Rows, file: Path) -> str:
    """The schema's metadata goes along, since that is where pandas puts an index of consecutive ids."""
    try:
        reader, columns = record_batches(frame)

        def written(rows: pa.Table) -> pa.Table:
            return pa.table({each: as_written(rows[each]) for each in columns}, metadata=reader.schema.metadata)

        with pq.ParquetWriter(file, written(pa.Table.from_batches([], reader.schema)).schema) as writer:
            for batch in reader:
                writer.write(written(pa.table(batch)))
    except (pa.ArrowException, ValueError, KeyError, TypeError) as error:
        problem = "; ".join(map(str, error.args))
        raise DataError(
            f"{title(name)} cannot be read: {problem}. Give each column one type and its own name"
        ) from error
    return str(file)
