"""The interface to durable live state. A store keeps opaque bytes in order; their meaning lies elsewhere.

Every write advances one *position*: by the number of its events, or by one if it has none.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from coldrank.errors import StateError
from coldrank.features.crosses import Entity

Rows = Mapping[Entity, Mapping[int, bytes]]  # by the key of the user's or item's id


class Batch(NamedTuple):
    """The events of one write, at the positions `end - size + 1` to `end`."""

    end: int
    size: int
    arrived: float  # seconds since 1970
    payload: bytes

    @property
    def start(self) -> int:
        """The position before its first event."""
        return self.end - self.size


class SeenEvent(NamedTuple):
    """What is remembered of an `event_id`."""

    position: int  # of its impression
    delay: float | None  # seconds from that to its click, if it has one


class Backlog(NamedTuple):
    events: int  # that have not been released
    since: float | None  # the arrival of the oldest event that the learner has not seen


class OutageError(StateError):
    """The store is out of reach or busy, and may well be back soon."""


class Store(Protocol):
    """Any number of threads and processes may share one. Failures are a `StateError`."""

    id: str  # made with the store, so that no position is ever read against another one

    def standing(self) -> tuple[int, Backlog]:
        """The position of the last write, and what is waiting to be learned. Every worker polls it."""

    def head(self) -> int:
        return self.standing()[0]

    def backlog(self) -> Backlog:
        return self.standing()[1]

    def exclusive(self) -> AbstractContextManager[None]:
        """Shut out other writers, and no reader. The block's `append` is durable once it ends, or void if it raises.

        If ending it fails, the `append` is either whole or void.
        """

    def append(self, rows: Rows, batch: Batch | None = None, seen: Mapping[str, SeenEvent] | None = None) -> int:
        """Once, last in an `exclusive` block: replace these rows and seen events, and add a batch.

        The batch starts after the head. Returns the new head.
        """

    def keep(self, records: Mapping[str, bytes]) -> None:
        """Once in an `exclusive` block: replace named records, together with any `append`. An empty one is removed.

        A record has no position. It holds what is derived from the writes, such as a checkpoint.
        """

    def rewrite(self, end: int, payload: bytes) -> None:
        """In an `exclusive` block of its own: replace the payload of a batch that has not expired."""

    def scrub(self) -> None:
        """Clear the store's files of whatever has been replaced or has expired, as far as the store allows."""

    def record(self, name: str) -> bytes | None: ...

    def rows(self, entity: Entity, keys: Sequence[int]) -> dict[int, bytes]:
        """Those of these rows that were ever written."""

    def seen_events(self, ids: Sequence[str]) -> dict[str, SeenEvent]:
        """Those of these events that are known, and have not expired."""

    def changed(self, after: int) -> tuple[int, Rows]:
        """The head, and as of that very moment the rows last written after a position."""

    def batches(self, after: int) -> Iterator[Batch]:
        """In order, those that end after a position."""

    def release(self, seen: int, released: int, arrived_before: float) -> None:
        """Note how far the learner has looked, and how far the served model goes. Neither ever moves back.

        Batches that are wholly released and arrived early enough expire, with their ids.
        """
