"""Finding a source's files, and loading each into DuckDB as a `Sheet`."""

import glob
import gzip
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from coldrank.engines.base import usable_cores
from coldrank.errors import DataError, SpecError, shown
from coldrank.spec import Csv
from coldrank_training.data.sheet import Sheet, folded, literal

_TITLE_LINES = 100
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_MEMORY, _THREADS = "1200MB", 4  # past the first a file spills to disk; each thread needs buffers within it


@dataclass(frozen=True)
class Source:
    """A log or a side table: a file, a folder or a glob."""

    root: Path
    pattern: str
    csv: Csv
    key: str  # a column that every file has; the header is the first line to name it
    is_log: bool = True

    def __str__(self) -> str:
        return str(self.root / self.pattern)

    def files(self) -> list[Path]:
        path = self.root / Path(self.pattern).expanduser()
        if path.is_dir():
            parts = (file.relative_to(path) for file in path.rglob("*"))
            found = [path / file for file in parts if not any(part[0] in "._" for part in file.parts)]
        elif path.exists():
            found = [path]
        else:
            pattern = Path(self.pattern).expanduser()
            found = [self.root / name for name in glob.glob(str(pattern), root_dir=self.root, recursive=True)]
        if files := sorted(file for file in found if file.is_file()):
            return files
        raise DataError(f"{self}: no such file. A spec's paths are relative to the spec, or to --data if it is given")

    def sheets(self, wanted: Collection[str] | None = None) -> Generator[Sheet, None, None]:
        """Each file in turn, with the wanted columns (by default all). A sheet lasts until the next is asked for."""
        for file in self.files():
            with self._open(file, wanted) as sheet:
                yield sheet

    @contextmanager
    def _open(self, file: Path, wanted: Collection[str] | None) -> Iterator[Sheet]:
        limits: dict[str, Any] = {"memory_limit": _MEMORY, "threads": min(usable_cores(), _THREADS)}
        with (
            TemporaryDirectory(prefix="coldrank-") as scratch,
            duckdb.connect(config={**_OFFLINE, **limits, "temp_directory": scratch}) as db,
        ):
            kind = Path(file.name.lower().removesuffix(".gz")).suffix
            delimiter = None
            try:
                db.sql("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
                if kind in (".parquet", ".pq"):
                    names, rows = _typed(db, f"read_parquet({_path(file)})")
                elif kind in (".jsonl", ".ndjson", ".json"):
                    names, rows = _json(db, file)
                else:
                    names, rows, delimiter = self._delimited(db, file, Path(scratch) / "text.csv")
                keep = None if wanted is None else set(map(folded, wanted))
                kept = [f"c{i}" for i, name in enumerate(names) if keep is None or folded(name) in keep]
                db.sql(f"CREATE TABLE sheet AS SELECT {', '.join(kept) or 'NULL'} FROM {rows}")
            except (duckdb.Error, OSError, EOFError) as error:
                raise DataError(f"{file}: cannot be read: {_cause(error)}") from error
            sheet = Sheet(file, db, names, self.csv, delimiter)
            sheet.require(self.key)
            yield sheet

    def _delimited(self, db: duckdb.DuckDBPyConnection, file: Path, copy: Path) -> tuple[list[str], str, str]:
        has_header = not self.is_log or (self.csv.header and self.csv.names is None)
        skip = self._copy_text(file, copy, has_header)
        quote = literal(self.csv.quote)
        dialect = f"{_path(copy)}, header = false, skip = {skip}, quote = {quote}, escape = {quote}, comment = ''"
        given = f", delim = {literal(self.csv.delimiter)}" if self.csv.delimiter else ""
        sniff = f"sniff_csv({dialect}{given}, all_varchar = true, ignore_errors = true)"
        ((delimiter, width),) = db.sql(f"SELECT Delimiter, len(Columns) FROM {sniff}").fetchall()
        cells = [f"c{i}" for i in range(width)]
        types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
        read = f"read_csv({dialect}, auto_detect = false, delim = {literal(delimiter)}, columns = {{{types}}})"
        names = [f"column{i}" for i in range(width)]
        first = [(cell or "").strip() for row in db.sql(f"FROM {read} LIMIT 1").fetchall() for cell in row]
        has_header = has_header or list(map(folded, first)) == list(map(folded, self.csv.names or names))
        if has_header:
            names = [name or fallback for name, fallback in zip(first, names, strict=False)]
        elif self.csv.names:
            if len(self.csv.names) != width:
                raise DataError(f"{file}: has {width} columns, but data.csv.names lists {len(self.csv.names)}")
            names = list(self.csv.names)
        filled = " OR ".join(f"trim({cell}) <> ''" for cell in cells)
        return names, f"(FROM {read} OFFSET {int(has_header)}) WHERE {filled}", delimiter

    def _copy_text(self, file: Path, copy: Path, has_header: bool) -> int:
        """Writes the file as UTF-8 with its title blanked. Returns the number of lines above the table."""
        edge = rf"[,;\t|{re.escape(self.csv.delimiter or '')}]"
        header = re.compile(rf'(^|{edge})"?{re.escape(folded(self.key))}"?({edge}|$)')
        opener = gzip.open if file.suffix.lower() == ".gz" else open
        try:
            with opener(file, "rt", encoding=self.csv.encoding) as text, copy.open("w", encoding="utf-8") as out:
                top = [line.lstrip("\ufeff") for line in islice(text, _TITLE_LINES)]
                filled = [number for number, line in enumerate(top) if line.strip()]
                if not filled:
                    raise DataError(f"{file}: is empty")
                named = [number for number in filled if has_header and header.search(folded(top[number]))]
                skip = (named or filled)[0]
                out.write("\n" * skip)
                out.writelines("\n" if line.isspace() else line for line in chain(top[skip:], text))
        except UnicodeError as error:
            raise DataError(
                f"{file}: is not {self.csv.encoding} text. Set data.csv.encoding (such as cp1252 or utf-16), or give "
                "a Parquet, CSV, TSV or JSON Lines file, named so"
            ) from error
        except LookupError as error:
            raise SpecError(f"data.csv.encoding: {shown(self.csv.encoding)} is no known text encoding") from error
        return skip


def _path(file: Path) -> str:
    return literal(glob.escape(str(file.absolute())))


def _typed(db: duckdb.DuckDBPyConnection, read: str) -> tuple[list[str], str]:
    """The names in a reader's output, and a FROM clause that calls its columns c0, c1 and so on."""
    names = db.sql(f"FROM {read}").columns
    return names, f"{read} AS file({', '.join(f'c{i}' for i in range(len(names)))})"


def _json(db: duckdb.DuckDBPyConnection, file: Path) -> tuple[list[str], str]:
    """Values are read as text, as in a CSV file, so that a column may hold both 7 and "007"."""
    names, _ = _typed(
        db, f"read_json({_path(file)}, sample_size = -1, maximum_depth = 1, map_inference_threshold = -1)"
    )
    types = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in names)
    return _typed(db, f"read_json({_path(file)}, columns = {{{types}}})")


def _cause(error: Exception) -> str:
    """DuckDB's account of a failure, with our settings in place of its own advice."""
    cause = re.split(r"Possible (?:fixes|Solution)|The search space|Try |\nLINE \d", str(error))[0]
    cause = "; ".join(line.strip()[:200] for line in cause.split("Error: ", 1)[-1].splitlines() if line.strip())
    if "CSV" in cause:
        return f"{cause}. Mend that line, or set data.csv.delimiter or data.csv.quote"
    return cause
