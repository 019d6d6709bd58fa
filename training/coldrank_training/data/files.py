"""Loading each of a source's files into DuckDB as a `Sheet`."""

import glob
import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import duckdb
import orjson

from coldrank.errors import DataError, SpecError, shown, suggest
from coldrank.spec import Csv, Data, Format
from coldrank.spec.data import Role
from coldrank_training.data.database import Database, database, literal
from coldrank_training.data.layout import TOP_LINES, first_record, guess_layout
from coldrank_training.data.paths import find_files, located, partitions
from coldrank_training.data.sheet import Sheet, folded

_FURTHER_MEMORY = "400MB"  # for a log that the spec does not name, which is only read through once


@dataclass(frozen=True)
class Source:
    """A log or a side table: a file, a folder or a glob, or several of those."""

    root: Path
    patterns: tuple[str, ...]
    csv: Csv
    key: str  # a column that every file has; the header is the first line to name it
    role: Role | Literal["log"] = "log"  # a log that the spec does not name has none
    format: Format = field(default_factory=Format)
    skipped: frozenset[Path] = frozenset()  # of its files, those that are not read as sheets

    @classmethod
    def of(cls, data: Data, root: Path, role: Role) -> "Source | None":
        """The files that the spec names under `role`, if it names any."""
        if not (pattern := getattr(data, role)):
            return None
        log, table_key = cls.log(data, root, pattern), {"users": data.user_id, "items": data.item_id}.get(role)
        return replace(log, key=table_key or log.key, role=role, format=data.formats.get(role, Format()))

    @classmethod
    def log(cls, data: Data, root: Path, pattern: str | tuple[str, ...]) -> "Source":
        """A log with the spec's columns, however it is written."""
        key = data.label or data.item_id
        assert key, "a spec has a label or an item id"
        return cls(root, (pattern,) if isinstance(pattern, str) else pattern, data.csv, key)

    @property
    def is_log(self) -> bool:
        return self.role not in ("users", "items")

    def __str__(self) -> str:
        return ", ".join(located(self.root, pattern) for pattern in self.patterns)

    def files(self) -> list[Path]:
        """Each once, however many of the paths lead to it."""
        found: dict[Path, Path] = {}
        for pattern in self.patterns:
            if not (files := find_files(self.root, pattern)):
                advice = "A spec's paths are relative to the spec, or to --data if it is given"
                raise DataError(f"{located(self.root, pattern)}: no such file. {advice}")
            found |= {file.resolve(): file for file in files if file.resolve() not in found}
        return list(found.values())

    def sheets(self, wanted: Collection[str] | None = None, needed: Collection[str] = ()) -> Iterator[Sheet]:
        """Each file that has rows, with the wanted columns (by default all). A sheet lasts until the next is asked for.

        Some file must have each of the `needed` columns.
        """
        every, last, unseen = self.files(), None, list(needed)
        files = [file for file in every if file not in self.skipped]
        for file in files:
            # The stated format is that of the first path, so a later one that has files of another type is guessed.
            source = self if len(self.patterns) == 1 or _type_of(file) == _type_of(every[0]) else self._unformatted()
            with database(_FURTHER_MEMORY) if self.role == "log" else database() as (db, scratch):
                try:
                    sheet = source._load(db, file, scratch, wanted) if file.stat().st_size else None
                except (duckdb.Error, OSError, EOFError, zlib.error) as error:
                    raise DataError(f"{file}: cannot be read: {_cause(error)}") from error
                if not sheet and len(files) == 1:
                    raise DataError(f"{file}: is empty")
                if sheet and (sheet.rows or len(files) == 1):
                    last, unseen = sheet, [name for name in unseen if not sheet.matches(name)]
                    for name in (self.key, *(unseen if file == files[-1] else ())):
                        sheet.require(name)
                    yield sheet
        if last is None or not last.rows:
            raise DataError(f"{self}: has no rows")
        for name in unseen:
            last.require(name)

    def _unformatted(self) -> "Source":
        return replace(self, format=Format())

    def _load(self, db: Database, file: Path, scratch: Path, wanted: Collection[str] | None) -> Sheet | None:
        """None for a text file of blank lines."""
        kind = _type_of(file)
        format = self.format.model_copy(update={"delimiter": None, "skip": None})
        if kind in (".parquet", ".pq") or _starts_with(file, b"PAR1\x15"):
            names, rows = _parquet(db, file, self.key)
        elif kind in (".jsonl", ".ndjson", ".json"):
            names, rows = _json(db, file)
        elif decoded := self._decode(file, scratch / "text.csv"):
            format, names = decoded
            rows = _delimited(scratch / "text.csv", len(names), self.csv, format)
        else:
            return None
        folders = {name: value for name, value in partitions(file).items() if folded(name) not in map(folded, names)}
        cells = [f"c{i}" for i in range(len(names))] + [literal(value or "") for value in folders.values()]
        names, keep = [*names, *folders], None if wanted is None else set(map(folded, wanted))
        kept = [f"{cells[i]} AS c{i}" for i, name in enumerate(names) if keep is None or folded(name) in keep]
        create = f"CREATE TABLE sheet AS SELECT {', '.join(kept) or 'NULL'} FROM "
        try:
            db.sql(create + rows)
        except duckdb.InvalidInputException as error:
            if not format.delimiter or format.escape or not self.csv.quote:
                raise
            # The first escaped quote may be anywhere in the file, so only reading it all can tell Spark's way.
            format = format.model_copy(update={"escape": "\\"})
            try:
                db.sql(create + _delimited(scratch / "text.csv", len(names) - len(folders), self.csv, format))
            except duckdb.InvalidInputException:
                raise error from None
        return Sheet(file, db, names, self.csv, format)

    def _decode(self, file: Path, copy: Path) -> tuple[Format, list[str]] | None:
        """Copies a text file's rows as UTF-8, on the same lines. Returns the file's format and its columns' names."""
        opener = gzip.open if file.suffix.lower() == ".gz" else open
        try:
            with opener(file, "rt", encoding=self.csv.encoding) as text, copy.open("w", encoding="utf-8") as out:
                top = [line.lstrip("\ufeff") for line in islice(text, TOP_LINES + (self.format.skip or 0))]
                if not any(map(str.strip, top)):
                    return None
                format, names, above = self._header(file, top)
                out.write("\n" * above)
                out.writelines("\n" if line.isspace() else line for line in chain(top[above:], text))
        except UnicodeError as error:
            raise DataError(
                f"{file}: is not {self.csv.encoding} text. Set data.csv.encoding (such as cp1252 or utf-16), or give "
                "a Parquet, CSV, TSV or JSON Lines file, named so"
            ) from error
        except LookupError as error:
            raise SpecError(f"data.csv.encoding: {shown(self.csv.encoding)} is no known text encoding") from error
        return format, names

    def _header(self, file: Path, top: list[str]) -> tuple[Format, list[str], int]:
        """The format, the columns' names, and the number of lines above the first row."""
        given = self.format.names or (self.csv.names if self.is_log else None)
        has_header = not given and (self.csv.header or not self.is_log)
        format = guess_layout(top, self.csv, self.format, self.key if has_header else None)
        skip = format.skip or 0
        first, lines = first_record(top[skip:], format.delimiter or ",", self.csv.quote)
        numbered = [f"column{i}" for i in range(len(first))]
        if has_header or list(map(folded, first)) == list(map(folded, given or numbered)):
            return format, [name or number for name, number in zip(first, numbered, strict=True)], skip + lines
        if given and len(given) != len(first):
            setting = "its `names` under data.formats" if self.format.names else "data.csv.names"
            raise DataError(f"{file}: has {len(first)} columns, but {setting} lists {len(given)}")
        return format, list(given or numbered), skip


def _type_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _pattern(file: Path) -> str:
    return literal(glob.escape(str(file.absolute())))


def _path(file: Path) -> str:
    """The first arguments of a DuckDB reader. Left to itself, it would put a folder's value in place of the file's."""
    return f"{_pattern(file)}, hive_partitioning = false"


def _starts_with(file: Path, mark: bytes) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(mark)) == mark


def _delimited(file: Path, width: int, csv: Csv, format: Format) -> str:
    """A FROM clause for the rows that hold anything, as text."""
    cells, quote = [f"c{i}" for i in range(width)], literal(csv.quote)
    escape = literal(format.escape or csv.quote)
    types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
    dialect = f"delim = {literal(format.delimiter or ',')}, quote = {quote}, escape = {escape}, comment = ''"
    filled = " OR ".join(f"trim({cell}) <> ''" for cell in cells)
    return (
        f"read_csv({_path(file)}, auto_detect = false, header = false, {dialect}, columns = {{{types}}}) WHERE {filled}"
    )


def _typed(db: Database, read: str) -> tuple[list[str], str]:
    """The names in a reader's output, and a FROM clause that calls its columns c0, c1 and so on."""
    names = db.sql(f"FROM {read}").columns
    return names, f"{read} AS file({', '.join(f'c{i}' for i in range(len(names)))})"


def _parquet(db: Database, file: Path, key: str) -> tuple[list[str], str]:
    """pandas stores an index of evenly spaced integers as no column, but as its start and step."""
    names, rows = _typed(db, f"read_parquet({_path(file)})")
    notes = db.sql(f"SELECT value FROM parquet_kv_metadata({_pattern(file)}) WHERE key = 'pandas'").fetchall()
    for index in (index for (note,) in notes for index in orjson.loads(note).get("index_columns", ())):
        if isinstance(index, dict) and index["name"] is not None and str(index["name"]) not in names:
            ids = f"{int(index['start'])} + {int(index['step'])} * (row_number() OVER () - 1)"
            names, rows = [*names, str(index["name"])], f"(SELECT *, {ids} AS c{len(names)} FROM {rows})"
        elif isinstance(index, dict) and folded(key) not in map(folded, [*names, *partitions(file)]):
            raise DataError(
                f"{file}: no column {key!r}{suggest(key, names)}. If that is the index of the pandas frame, call "
                f"rename_axis({key!r}).reset_index() before to_parquet()"
            )
    return names, rows


def _json(db: Database, file: Path) -> tuple[list[str], str]:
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
