"""Erasing deleted users from the event log, the checkpoints, the messages set aside and the store's files.

Every reader already passes over a deleted user's values, so this changes no score. It has to read the whole log, so it
runs in the background, and one pass serves all the deletions that are waiting.
"""

import logging
import threading
import time
from collections.abc import Callable

from coldrank.errors import StateError
from coldrank.live import checkpoints
from coldrank.live.event_log import events_of, last_deletion, payload_of
from coldrank.live.features import LiveFeatures
from coldrank.live.set_aside import REJECTED, WAITING, SetAside
from coldrank.live.store import Store

log = logging.getLogger("coldrank")
_ERASED = "erased"  # the record with the position up to which deletions have been erased
_WAIT_SECONDS, _RETRY_SECONDS = 3.0, 5.0
_REST = 20  # times the length of a long pass


def is_pending(store: Store) -> bool:
    return int(store.record(_ERASED) or 0) < last_deletion(store)


def erase(store: Store, latest: Callable[[], LiveFeatures]) -> None:
    """One pass. If it is cut short, the deletions stay pending."""
    position, live = last_deletion(store), latest()
    if live.snapshot.deletions["user"].tables:
        for batch in store.batches(0):
            if batch.end > position:
                break
            if live.erased(events_of(batch)).any():
                with store.exclusive():  # read again, since another worker may be erasing later deletions
                    if (same := next(store.batches(batch.end - 1), None)) and same.end == batch.end:
                        blanked = live.converter.stamped(live.read(events_of(same)))
                        store.rewrite(same.end, payload_of(blanked))
        checkpoints.forget_users(live.snapshot, store)
        for name in (REJECTED, WAITING):
            SetAside(store, name).forget_users(live.snapshot)
        store.scrub()
    with store.exclusive():
        store.keep({_ERASED: b"%d" % max(position, int(store.record(_ERASED) or 0))})


class Eraser:
    """Runs passes on a thread of its own, until no deletion is pending."""

    def __init__(self, store: Store, latest: Callable[[], LiveFeatures]) -> None:
        self._store, self._latest = store, latest
        self._turn, self._queued, self._not_before = threading.Lock(), threading.Lock(), 0.0

    def start(self, *, wait: bool) -> None:
        """With `wait`, it returns once a short log has been erased. It does not wait for a long one."""
        if self._queued.acquire(blocking=False):
            wait &= not self._turn.locked() and time.monotonic() >= self._not_before
            thread = threading.Thread(target=self._run, name="coldrank-erase", daemon=True)
            thread.start()
            if wait:
                thread.join(_WAIT_SECONDS)

    def _run(self) -> None:
        """Writes wait during a part of each pass, so a long pass is followed by a much longer rest."""
        with self._turn:
            self._queued.release()
            while True:
                time.sleep(max(self._not_before - time.monotonic(), 0))
                started, rest = time.monotonic(), 0.0
                try:
                    if not is_pending(self._store):
                        return
                    erase(self._store, self._latest)
                except StateError as error:
                    log.warning("Deleted users are not erased from the state yet: %s", error)
                    rest = _RETRY_SECONDS
                seconds = time.monotonic() - started
                self._not_before = time.monotonic() + (_REST * seconds if seconds > _WAIT_SECONDS else rest)
