"""Messages of a feed that could not be stored as events, kept in the live state with the reason."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import RootModel

from coldrank.features.store import FeatureStore
from coldrank.live.event_log import from_bytes, to_bytes
from coldrank.live.store import Store

log = logging.getLogger("coldrank")
REJECTED, WAITING = "rejected", "waiting"  # the two lists: bad messages, and clicks that came before their impression
_SMALL_PAGE = 1 << 15  # bytes, up to which a page takes more messages
_ERASED = "a user was deleted, so the message and the reason were erased"
_Sizes = RootModel[dict[int, int]]  # of a list's pages, by number, oldest first


class Message(NamedTuple):
    topic: str
    partition: int
    offset: int
    sent: int  # microseconds since 1970
    value: bytes | None


class Entry(NamedTuple):
    message: Message
    reason: str
    at: float  # when it was set aside, in seconds since 1970
    position: int  # the state's head at that moment
    users: list[int] | None  # the keys of those whom it is about, or None if that cannot be told


class SetAside:
    """One list, as compressed pages among the store's records. Any number of processes may share it."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name

    def _sizes(self) -> dict[int, int]:
        return _Sizes.model_validate_json(self._store.record(self._name) or b"{}").root

    def _page(self, number: int) -> list[Entry]:
        if not (body := self._store.record(f"{self._name} {number}")):
            return []
        rows = zip(*from_bytes(body).to_pydict().values(), strict=True)
        return [Entry(Message(*row[: len(Message._fields)]), *row[len(Message._fields) :]) for row in rows]

    def _keep(self, sizes: dict[int, int], bodies: dict[int, bytes]) -> None:
        """An empty body removes its page."""
        sizes = sizes | {number: len(body) for number, body in bodies.items()}
        index = _Sizes({number: size for number, size in sizes.items() if size}).model_dump_json().encode()
        self._store.keep({f"{self._name} {number}": body for number, body in bodies.items()} | {self._name: index})

    def pages(self) -> Iterator[tuple[int, list[Entry]]]:
        """Oldest first, each with its number."""
        return ((number, self._page(number)) for number in self._sizes())

    def add(self, entries: Sequence[Entry], most_bytes: int) -> None:
        """Durable once it returns. Past `most_bytes`, the oldest pages are dropped."""
        if not entries:
            return
        with self._store.exclusive():
            sizes = self._sizes()
            last = max(sizes, default=0)
            number = last if sizes.get(last, _SMALL_PAGE) < _SMALL_PAGE else last + 1
            bodies = {number: _body([*self._page(number), *entries])}
            older = {other: size for other, size in sizes.items() if other != number}
            excess = sum(older.values()) + len(bodies[number]) - most_bytes
            for other, size in older.items():
                if excess > 0:
                    bodies[other], excess = b"", excess - size
            self._keep(sizes, bodies)
        if len(bodies) > 1:
            log.warning("The %s messages are past --max-set-aside-mb, so the oldest are now only in Kafka", self._name)

    def remove(self, number: int, entries: Sequence[Entry]) -> None:
        """Take these off a page, which may have gained others since it was read."""
        if messages := {entry.message for entry in entries}:
            with self._store.exclusive():
                left = [entry for entry in self._page(number) if entry.message not in messages]
                self._keep(self._sizes(), {number: _body(left)})

    def forget_users(self, features: FeatureStore) -> None:
        """Erase each message that is, or may be, about a user who was deleted after it came."""
        for number, entries in self.pages():
            if without_deleted_users(entries, features) != entries:
                with self._store.exclusive():
                    self._keep(self._sizes(), {number: _body(without_deleted_users(self._page(number), features))})


def without_deleted_users(entries: list[Entry], features: FeatureStore) -> list[Entry]:
    """The same entries, of which those that are due to be erased have neither their text nor their reason."""
    users = np.array([user for entry in entries for user in entry.users or ()], np.int64)
    deleted_at = dict(zip(users.tolist(), features.deleted_at(users).tolist(), strict=True))
    last = features.deleted_at(features.deleted_users()).max(initial=0)

    def is_due(entry: Entry) -> bool:
        deletions = [last] if entry.users is None else [deleted_at.get(user, 0) for user in entry.users]
        return any(position > entry.position for position in deletions)

    return [
        entry._replace(message=entry.message._replace(value=None), reason=_ERASED, users=[]) if is_due(entry) else entry
        for entry in entries
    ]


def _body(entries: Sequence[Entry]) -> bytes:
    if not entries:
        return b""
    columns = zip(*((*entry.message, *entry[1:]) for entry in entries), strict=True)
    return to_bytes(pa.table(dict(zip((*Message._fields, *Entry._fields[1:]), map(list, columns), strict=True))))
