"""Turning a batch of messages into writes of feedback. A message that cannot be one is set aside."""

import re
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, compress
from operator import not_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from coldrank.errors import RequestError, shown
from coldrank.events.batch import Events
from coldrank.features.values import MISSING, BadValue
from coldrank.kafka.settings import ConsumerSettings
from coldrank.kinds.columns import blank_of
from coldrank.live.bodies import MAX_ROWS, Feedback, check_times
from coldrank.live.features import LiveFeatures
from coldrank.live.others import OtherVersions
from coldrank.live.set_aside import REJECTED, WAITING, Entry, Message, SetAside, without_deleted_users
from coldrank.live.store import Store
from coldrank.live.writer import Receipt, Writer
from coldrank.request import read_column
from coldrank.spec import Spec

Result = TypeVar("Result")
_CHUNK = 512  # events that are read at a time, so that one bad message has only a few others read again
_BOM = b"\xef\xbb\xbf"


class _Parsed(NamedTuple):
    """A message whose shape is right. Like the body of a write, it applies whole or not at all."""

    message: Message
    rows: list[dict[str, Any]]


Refused = list[tuple[_Parsed, str]]  # each with its reason


class Intake:
    """When one of its calls returns, all that it was given is durable. After a failure, the call is safe to repeat."""

    def __init__(
        self,
        store: Store,
        latest: Callable[[], LiveFeatures],
        settings: ConsumerSettings,
        others: Callable[[], OtherVersions] = OtherVersions,
    ) -> None:
        self._store, self._latest, self._settings = store, latest, settings
        self._writer = Writer(store, latest, settings.max_unlearned, others=others)
        self._waiting = SetAside(store, WAITING)
        self.counts = Counter[str]()  # events by their outcome, and messages by the list that they joined
        self.last_rejected: Message | None = None

    def take(self, messages: Sequence[Message]) -> None:
        refused = Refused()
        for group in _groups(_parsed(messages, refused)):
            early = self._store_all(group, refused)
            self._set_aside(WAITING, [(each, "its impression has not come yet") for each in early])
        self._set_aside(REJECTED, refused)

    def retry_waiting(self, read_to: float) -> None:
        """Store the clicks whose impression has come by now, and reject those that have waited too long.

        `read_to` is the last moment at which the feed had been read to its end. Waiting counts only up to then, since
        after that an impression may be in the feed and still unread.
        """
        minutes = self._settings.wait_minutes
        for number, entries in self._waiting.pages():
            kept = (entry.message for entry in without_deleted_users(entries, self._latest().snapshot))
            waiting = [_Parsed(message, _rows_of(message.value)) for message in kept if message.value]
            (ready, early), refused = self._split_off_early(waiting, set()), Refused()
            for group in _groups(ready):
                early += self._store_all(group, refused)
            overdue = {entry.message for entry in entries if read_to >= entry.at + 60 * minutes}
            reason = f"an event names no item, and no impression with its event_id came within {minutes:g} minutes"
            self._set_aside(REJECTED, refused + [(each, reason) for each in early if each.message in overdue])
            staying = {each.message for each in early} - overdue
            self._waiting.remove(number, [entry for entry in entries if entry.message not in staying])

    def _store_all(self, group: list[_Parsed], refused: Refused) -> list[_Parsed]:
        """In one write, as a rule. Adds the bad ones to `refused`, and returns those that came too early."""
        live = self._latest()
        read = partial(_events, live=live, foreign=self._writer.others().columns)
        whole, clicks = _by_kind(group, live.snapshot.spec)
        parts = [part for chunk in _groups(whole, _CHUNK) for part in _sifted(chunk, read, refused)]
        clicks = [each for some, _ in _sifted(clicks, read, refused) for each in some]
        clicks, early = self._split_off_early(clicks, {name for _, events in parts for name in events["id"].tolist()})
        parts += _sifted(clicks, read, refused)
        ready = [each for some, _ in parts for each in some]

        def write(some: list[_Parsed]) -> Receipt:
            return self._writer.record(_stacked([events for _, events in parts]) if some is ready else read(some))

        for _, receipt in _sifted(ready, write, refused):
            self.counts.update(receipt._asdict())
        return early

    def _split_off_early(self, clicks: list[_Parsed], arriving: set[str]) -> tuple[list[_Parsed], list[_Parsed]]:
        """Those whose impressions are stored or `arriving`, and the others. Kafka keeps no order between partitions."""
        item_id = self._latest().snapshot.spec.data.item_id or ""
        needs = [
            {str(row["event_id"]) for row in each.rows}
            - {str(row["event_id"]) for row in each.rows if row.get(item_id) is not None}
            for each in clicks
        ]
        unknown = set[str]().union(*needs) - arriving
        unknown -= self._store.seen_events(list(unknown)).keys()
        is_ready = [unknown.isdisjoint(ids) for ids in needs]
        return list(compress(clicks, is_ready)), list(compress(clicks, map(not_, is_ready)))

    def _set_aside(self, name: str, refused: Refused) -> None:
        if not refused:
            return
        live, now, head = self._latest(), time.time(), self._store.head()
        entries = [
            Entry(each.message, reason, now, head, _users(each.rows, live, is_valid=name == WAITING))
            for each, reason in refused
        ]
        SetAside(self._store, name).add(entries, int(self._settings.max_set_aside_mb * 2**20))
        self.counts[name] += len(entries)
        if name == REJECTED:
            self.last_rejected = entries[-1].message


def _parsed(messages: Iterable[Message], refused: Refused) -> Iterator[_Parsed]:
    """One at a time, since a message may hold thousands of events. Adds the others to `refused`."""
    for message in messages:
        try:
            yield _Parsed(message, _rows_of(message.value))
        except RequestError as error:
            refused.append((_Parsed(message, []), str(error)))


def _rows_of(value: bytes | None) -> list[dict[str, Any]]:
    """A message is one event, or the body of a `POST /feedback`."""
    try:
        document = orjson.loads((value or b"").removeprefix(_BOM))
    except orjson.JSONDecodeError as error:
        raise RequestError("message", f"is not valid JSON: {error}") from error
    if type(document) is not dict:
        raise RequestError("message", f'expected an event or {{"events": [...]}}, got {shown(document)}')
    return Feedback.of(document).events if "events" in document and "event_id" not in document else [document]


def _by_kind(group: list[_Parsed], spec: Spec) -> tuple[list[_Parsed], list[_Parsed]]:
    """The messages whose events all name their item, and the others, which can only be clicks on earlier events."""
    item_id = spec.data.item_id
    clicks = {at for at, each in enumerate(group) for row in each.rows if item_id and row.get(item_id) is None}
    return [each for at, each in enumerate(group) if at not in clicks], [group[at] for at in sorted(clicks)]


def _groups(parsed: Iterable[_Parsed], most: int = MAX_ROWS) -> Iterator[list[_Parsed]]:
    """Each has up to `most` events, or else one message."""
    group: list[_Parsed] = []
    rows = 0
    for each in parsed:
        if group and rows + len(each.rows) > most:
            yield group
            group, rows = [], 0
        if each.rows:
            group.append(each)
            rows += len(each.rows)
    if group:
        yield group


def _events(group: list[_Parsed], live: LiveFeatures, foreign: frozenset[str]) -> Events:
    """An event without a time has that of its message, so that it does not depend on when it is read."""
    events = live.converter.feedback([row for each in group for row in each.rows], foreign)
    given = events.values.get(live.snapshot.spec.data.time or "")
    if given is None or given.null_count:
        sent = np.repeat([each.message.sent for each in group], [len(each.rows) for each in group])
        times = sent if given is None else np.where(given.is_valid(), events["time"], sent)
        events = live.converter.stamped(events.with_facts(time=times))
    check_times(events, live.snapshot)
    return events


def _stacked(parts: list[Events]) -> Events:
    """A column that a part lacks is missing there, as it is in an event that leaves it out."""
    blanks = {name: blank_of(column) for part in parts for name, column in part.columns.items()}
    missing = ({name: np.full((len(part), 1), blank) for name, blank in blanks.items()} for part in parts)
    return Events.stack([part.with_columns(gaps | part.columns) for part, gaps in zip(parts, missing, strict=True)])


def _sifted(
    group: list[_Parsed], action: Callable[[list[_Parsed]], Result], refused: Refused
) -> Iterator[tuple[list[_Parsed], Result]]:
    """The action's results for the whole group or, where it refuses that, for each part of it that it takes."""
    if not group:
        return
    try:
        result = action(group)
    except RequestError as error:
        if len(group) == 1:
            refused.append((group[0], str(error)))
            return
        parts = _split_at_fault(group, error.field)
    else:
        yield group, result
        return
    for part in parts:
        yield from _sifted(part, action, refused)


def _split_at_fault(group: list[_Parsed], field: str) -> list[list[_Parsed]]:
    """The messages before the one that `field` is in, that one, and the later ones. Those may all be bad too, so they
    are halved."""
    at = len(group) // 2
    if event := re.match(r"events\[(\d+)\]", field):
        at = bisect_right(list(accumulate(len(each.rows) for each in group)), int(event[1]))
    middle = (at + 1 + len(group)) // 2
    return [group[:at], [group[at]], group[at + 1 : middle], group[middle:]]


def _users(rows: list[dict[str, Any]], live: LiveFeatures, *, is_valid: bool) -> list[int] | None:
    """A bad message that names no user may well have one, under a wrong name."""
    spec = live.snapshot.spec
    if not (name := spec.data.user_id):
        return []
    with suppress(BadValue):
        raw = live.converter.respell(name, [row.get(name) for row in rows])
        keys = read_column(raw, spec.inputs("user")[name], live.converter.digits.get(name, 0))[:, 0].tolist()
        if is_valid or (keys and MISSING not in keys):
            return [key for key in keys if key != MISSING]
    return None
