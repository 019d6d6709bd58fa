"""The `Store` in Redis. A write is one script, which applies only while its writer still holds the lock."""

import logging
import math
import struct
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import orjson
from redis.exceptions import LockError, ResponseError
from redis.lock import Lock

from coldrank.errors import StateError
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.live.redis import scripts
from coldrank.live.redis.checks import check_server
from coldrank.live.redis.link import REFUSALS, Link
from coldrank.live.store import Backlog, Batch, OutageError, Rows, SeenEvent, Store

log = logging.getLogger("coldrank")
LEASE_SECONDS = 5.0  # how long a writer that died or froze can keep the others out
_BUSY_SECONDS, _POLL_SECONDS = 20, 0.002
_PAGE, _PAGE_BYTES = 2000, 1 << 20  # of one script, during which Redis answers nobody else
_ROW, _MARK = struct.Struct("<Bq"), struct.Struct("<qd")  # entity and key; position and delay, or NaN


class _Entry(NamedTuple):
    """Of a batch."""

    end: int
    size: int
    events: int  # ever stored, up to its end
    arrived: float

    @classmethod
    def parse(cls, text: bytes) -> "_Entry":
        end, size, events, arrived = text.split()
        return cls(int(end), int(size), int(events), float(arrived))


@dataclass
class _Turn(threading.local):
    """A thread's `exclusive` block."""

    writer: str = ""  # lasts until a write fails
    token: str = ""
    head: int = 0  # when the block began
    write: Sequence[Any] = ()
    records: Sequence[Any] = ()


class RedisStore(Store):
    def __init__(self, url: str) -> None:
        self._link, self._turn = Link(url), _Turn()
        self._script = cache(self._link.client.register_script)
        self._known, self._noting = (0, b""), threading.Lock()  # the highest head seen, and its writer
        check_server(self._link)
        with self._link.calling():
            version, name = self._script(scripts.OPEN)(scripts.KEYS, [uuid.uuid4().hex])
        if version is None:
            raise StateError(f"{self._link.name} {REFUSALS['damaged']}")
        if version != b"%d" % scripts.VERSION:
            found = version.decode(errors="replace")
            raise StateError(f"{self._link.name} has state format {found}, and this release reads {scripts.VERSION}")
        self.id = name.decode()
        self.head()

    def _run(self, script: str, *values: Any) -> tuple[int, Any]:
        """The head as the script left it, and its answer."""
        known, writer = self._known
        with self._link.calling():
            head, writer, answer = self._script(script)(scripts.KEYS, [self.id, writer, known, *values])
        with self._noting:
            self._known = max(self._known, (int(head), writer))
        return int(head), answer

    def _look_up(self, script: str, names: Sequence[str | bytes]) -> Iterator[bytes | None]:
        for start in range(0, len(names), _PAGE):
            yield from self._run(script, *names[start : start + _PAGE])[1]

    def standing(self) -> tuple[int, Backlog]:
        head, (events, released, unreleased, unseen) = self._run(scripts.STANDING)
        waiting = 0
        if unreleased:
            first = _Entry.parse(unreleased)
            waiting = int(events) - first.events + min(first.size, first.end - int(released))
        return head, Backlog(waiting, _Entry.parse(unseen).arrived if unseen else None)

    def _acquire(self, token: str) -> bool:
        self._turn.head, acquired = self._run(scripts.ACQUIRE, token, round(1000 * LEASE_SECONDS))
        return bool(acquired)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        turn, lock = self._turn, Lock(self._link.client, scripts.LOCK, sleep=_POLL_SECONDS, thread_local=False)
        lock.do_acquire = self._acquire  # type: ignore[method-assign]  # its own SET fails on a full Redis
        turn.token, committed = uuid.uuid4().hex, False
        if not lock.acquire(blocking_timeout=_BUSY_SECONDS, token=turn.token):
            raise OutageError(f"{self._link.name}: other writers held the lock for {_BUSY_SECONDS} s; try again")
        try:
            yield
            if turn.write:
                # If the outcome stays unknown, this writer's name must not vouch for another write at that position.
                writer, turn.writer = turn.writer or uuid.uuid4().hex, ""
                append = scripts.APPEND if self._link.needs_aof else scripts.APPEND_WITHOUT_AOF
                self._run(append, turn.token, writer, turn.head, *turn.write, *turn.records)
                turn.writer, committed = writer, True
            elif turn.records:
                self._run(scripts.KEEP, turn.token, *turn.records)
        finally:
            turn.write = turn.records = ()
            if not committed:
                with suppress(StateError), self._link.calling(), suppress(LockError):  # or else it runs out
                    lock.release()
        if self._link.needs_aof:
            self._await_file()

    def _await_file(self) -> None:
        """With `appendfsync everysec` and a slow disk, Redis answers before it has written to its file at all."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while self._run(scripts.UNWRITTEN)[1]:
            if time.monotonic() > deadline:
                raise OutageError(f"{self._link.name} cannot write its append-only file; check its disk")
            time.sleep(_POLL_SECONDS)

    def append(self, rows: Rows, batch: Batch | None = None, seen: Mapping[str, SeenEvent] | None = None) -> int:
        batch, seen = batch or Batch(self._turn.head + 1, 0, 0, b""), seen or {}
        named = [
            (_ROW.pack(ENTITIES.index(entity), key), body) for entity in rows for key, body in rows[entity].items()
        ]
        packed = [(name, _MARK.pack(at, math.nan if delay is None else delay)) for name, (at, delay) in seen.items()]
        new = orjson.dumps([name for name, event in seen.items() if event.position > self._turn.head])
        self._turn.write = (*batch, new, len(named), len(packed), *chain(*named, *packed))
        return batch.end

    def keep(self, records: Mapping[str, bytes]) -> None:
        self._turn.records = list(chain(*records.items()))

    def rewrite(self, end: int, payload: bytes) -> None:
        self._run(scripts.REWRITE, self._turn.token, end, payload)

    def scrub(self) -> None:
        """Redis rewrites its append-only file in the background. One that is under way began too early."""
        with self._link.calling() as client:
            try:
                client.bgrewriteaof()
            except ResponseError as error:
                if "in progress" in str(error):
                    raise OutageError(f"{self._link.name} is still rewriting its append-only file") from None
                log.warning(
                    "%s refuses BGREWRITEAOF, so its files keep erased values until it rewrites them", self._link.name
                )

    def record(self, name: str) -> bytes | None:
        body: bytes | None = self._run(scripts.RECORD, name)[1]
        return body

    def rows(self, entity: Entity, keys: Sequence[int]) -> dict[int, bytes]:
        bodies = self._look_up(scripts.ROWS, [_ROW.pack(ENTITIES.index(entity), key) for key in keys])
        return {key: body for key, body in zip(keys, bodies, strict=True) if body is not None}

    def seen_events(self, ids: Sequence[str]) -> dict[str, SeenEvent]:
        found = zip(ids, self._look_up(scripts.MARKS, ids), strict=True)
        seen = ((name, _MARK.unpack(event)) for name, event in found if event)
        return {name: SeenEvent(position, None if math.isnan(delay) else delay) for name, (position, delay) in seen}

    def changed(self, after: int) -> tuple[int, Rows]:
        """A row that is written meanwhile moves to a later page, so all is as of the moment of the last page."""
        rows: dict[Entity, dict[int, bytes]] = {entity: {} for entity in ENTITIES}
        while True:
            head, (reached, names, bodies) = self._run(scripts.CHANGED, after, _PAGE)
            for (entity, key), body in zip(_ROW.iter_unpack(names), bodies, strict=True):
                rows[ENTITIES[entity]][key] = body
            if (after := int(reached)) >= head:
                return head, rows

    def batches(self, after: int) -> Iterator[Batch]:
        count = 1  # many callers want only the first
        while page := self._run(scripts.BATCHES, after, count, _PAGE_BYTES)[1]:
            for entry, payload in page:
                after, size, _, arrived = _Entry.parse(entry)
                yield Batch(after, size, arrived, payload)
            count = min(2 * count, 256)

    def release(self, seen: int, released: int, arrived_before: float) -> None:
        while True:
            with self.exclusive():
                if not self._run(scripts.RELEASE, self._turn.token, seen, released, arrived_before, _PAGE)[1]:
                    return
            time.sleep(2 * _POLL_SECONDS)  # so that writes get their turn
