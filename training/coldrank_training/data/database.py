"""A DuckDB database for one job, and SQL for the user's text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from coldrank.engines.base import usable_cores

Database = duckdb.DuckDBPyConnection
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_THREADS = 4  # each needs buffers within the limit on memory


@contextmanager
def database(memory: str = "1200MB") -> Iterator[tuple[Database, Path]]:
    """The database, and the temporary folder that it spills to once it needs more `memory`."""
    limits: dict[str, Any] = {"memory_limit": memory, "threads": min(usable_cores(), _THREADS)}
    with (
        TemporaryDirectory(prefix="coldrank-") as scratch,
        duckdb.connect(config={**_OFFLINE, **limits, "temp_directory": scratch}) as db,
    ):
        db.sql("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield db, Path(scratch)


def literal(text: str) -> str:
    """Text as an SQL constant."""
    return "'" + text.replace("'", "''") + "'"


def fits(value: str, pattern: str) -> str:
    """SQL for whether the whole of a value matches a regular expression."""
    return f"regexp_full_match({value}, {literal(pattern)})"


def among(value: str, texts: Iterable[str]) -> str:
    """SQL for whether a value is one of these texts."""
    return f"list_contains([{', '.join(map(literal, texts))}], {value})"
