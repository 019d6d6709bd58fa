"""The embedded store: one SQLite file in write-ahead mode, synced at every commit."""

import sqlite3
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from coldrank.errors import DiskError, StateError
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.live.store import Backlog, Batch, Rows, SeenEvent, Store
from coldrank.migrations import state as migration

VERSION = 2
FILE = "state.sqlite"
_APPLICATION = 0x434F4C44  # "COLD"
_BUSY_SECONDS = 20
_PAGE = 500  # values bound to one statement
_MANY_EVENTS, _LARGE_CACHE_KIB = 2000, 96 * 1024
_SETTINGS = "PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864"
_SCHEMA = (
    "CREATE TABLE state (id TEXT, head INT, seen INT, released INT, unreleased INT)",
    "CREATE TABLE rows (half TEXT, key INT, position INT, body BLOB, UNIQUE (half, key))",
    "CREATE INDEX rows_by_position ON rows (position)",
    "CREATE TABLE batches (last INTEGER PRIMARY KEY, size INT, arrived REAL, payload BLOB)",
    "CREATE TABLE marks (id TEXT PRIMARY KEY, position INT, delay REAL) WITHOUT ROWID",
    "CREATE INDEX marks_by_position ON marks (position)",
    "CREATE TABLE records (name TEXT PRIMARY KEY, body BLOB)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


class SqliteStore(Store):
    def __init__(self, folder: Path) -> None:
        self._path, self._local = folder / FILE, threading.local()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                self._prepare()
        except OSError as error:
            raise StateError(f"cannot keep the live state in {folder}: {error.strerror or error}") from error
        self.id: str = self._ask("SELECT id FROM state")[0][0]

    def _prepare(self) -> None:
        if not self._ask("SELECT 1 FROM sqlite_master"):
            self._ask("PRAGMA journal_mode = WAL")
            with self.exclusive():
                for statement in _SCHEMA:
                    self._ask(statement)
                self._ask("INSERT INTO state VALUES (?, 0, 0, 0, 0)", uuid.uuid4().hex)
        if self._ask("PRAGMA application_id") != [(_APPLICATION,)]:
            raise StateError(f"{self._path} is not coldrank's; choose another folder")
        if self._ask("PRAGMA user_version") == [(1,)]:
            with self.exclusive():
                for statement in migration.SQLITE:
                    self._ask(statement)
        if (version := self._ask("PRAGMA user_version")[0][0]) != VERSION:
            raise StateError(f"{self._path} has state format {version}, and this release reads {VERSION}")
        self._ask("PRAGMA journal_mode = WAL")  # a restored backup has lost it

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """This thread's connection."""
        try:
            if not hasattr(self._local, "connection"):
                connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)
                connection.executescript(_SETTINGS)
                self._local.connection = connection
            yield self._local.connection
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise DiskError(f"the disk of {self._path} is full or failing ({error}); nothing was stored") from error
            raise StateError(f"cannot use {self._path}: {error}") from error

    def _ask(self, statement: str, *values: Any) -> list[Any]:
        with self._database() as database:
            return database.execute(statement, values).fetchall()

    def _among(self, statement: str, keys: Sequence[Any], *values: Any) -> Iterator[Any]:
        for start in range(0, len(keys), _PAGE):
            page = keys[start : start + _PAGE]
            yield from self._ask(f"{statement} IN ({','.join('?' * len(page))})", *values, *page)

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        with self._database() as database:
            database.execute(f"BEGIN {kind}")
            try:
                yield
                database.commit()
            finally:
                database.rollback()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._transaction("IMMEDIATE"):
            yield

    def standing(self) -> tuple[int, Backlog]:
        oldest = "SELECT arrived FROM batches WHERE last > seen ORDER BY last LIMIT 1"
        [(head, *backlog)] = self._ask(f"SELECT head, unreleased, ({oldest}) FROM state")
        return head, Backlog(*backlog)

    def append(self, rows: Rows, batch: Batch | None = None, seen: Mapping[str, SeenEvent] | None = None) -> int:
        head = batch.end if batch else self.head() + 1
        with self._database() as database:
            database.executemany(
                "REPLACE INTO rows VALUES (?, ?, ?, ?)",
                [(entity, key, head, body) for entity, bodies in rows.items() for key, body in bodies.items()],
            )
            database.executemany("INSERT INTO batches VALUES (?, ?, ?, ?)", [batch] if batch else [])
            marks = [(name, *seen[name]) for name in sorted(seen)] if seen else []  # so each page is visited once
            if len(marks) > _MANY_EVENTS:  # random ids touch a page each, and the default cache holds 500 pages
                database.execute(f"PRAGMA cache_size = -{_LARGE_CACHE_KIB}")
            database.executemany("REPLACE INTO marks VALUES (?, ?, ?)", marks)
            database.execute(
                "UPDATE state SET head = ?, unreleased = unreleased + ?", (head, batch.size if batch else 0)
            )
        return head

    def keep(self, records: Mapping[str, bytes]) -> None:
        with self._database() as database:
            database.executemany("REPLACE INTO records VALUES (?, ?)", [each for each in records.items() if each[1]])
            database.executemany(
                "DELETE FROM records WHERE name = ?", [[name] for name in records if not records[name]]
            )

    def rewrite(self, end: int, payload: bytes) -> None:
        self._ask("UPDATE batches SET payload = ? WHERE last = ?", payload, end)

    def scrub(self) -> None:
        """It rewrites the whole file, since even `secure_delete` leaves copies of rows that moved between pages."""
        self._ask("VACUUM")
        if self._ask("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            raise StateError(f"{self._path} is being read, so its write-ahead log cannot be emptied just now")

    def record(self, name: str) -> bytes | None:
        return next((body for (body,) in self._ask("SELECT body FROM records WHERE name = ?", name)), None)

    def rows(self, entity: Entity, keys: Sequence[int]) -> dict[int, bytes]:
        return dict(self._among("SELECT key, body FROM rows WHERE half = ? AND key", keys, entity))

    def seen_events(self, ids: Sequence[str]) -> dict[str, SeenEvent]:
        return {
            name: SeenEvent(*event)
            for name, *event in self._among("SELECT id, position, delay FROM marks WHERE id", sorted(ids))
        }

    def changed(self, after: int) -> tuple[int, Rows]:
        nested = hasattr(self._local, "connection") and self._local.connection.in_transaction
        if not nested:
            with self._transaction("DEFERRED"):
                return self.changed(after)
        statement = "SELECT key, body FROM rows INDEXED BY rows_by_position WHERE position > ? AND half = ?"
        return self.head(), {entity: dict(self._ask(statement, after, entity)) for entity in ENTITIES}

    def batches(self, after: int) -> Iterator[Batch]:
        count = 1  # many callers want only the first
        while page := self._ask("SELECT * FROM batches WHERE last > ? ORDER BY last LIMIT ?", after, count):
            yield from map(Batch._make, page)
            after, count = page[-1][0], min(2 * count, 64)

    def release(self, seen: int, released: int, arrived_before: float) -> None:
        with self.exclusive():
            self._ask("UPDATE state SET seen = max(seen, ?), released = max(released, ?)", seen, released)
            unreleased = "SELECT total(min(size, last - released)) FROM batches WHERE last > released"
            self._ask(f"UPDATE state SET unreleased = ({unreleased})")
        oldest = "SELECT last, arrived < ? AND last <= released FROM batches, state ORDER BY last LIMIT 16"
        while expired := [last for last, due in self._ask(oldest, arrived_before) if due]:
            with self.exclusive():  # a few at a time, so that writes get their turn
                self._ask("DELETE FROM batches WHERE last <= ?", expired[-1])
                self._ask("DELETE FROM marks WHERE position <= ?", expired[-1])
