"""Keeping the event log within its limit, whether or not a learner is following it."""

import logging
import time

from coldrank.errors import BacklogError
from coldrank.live import checkpoints
from coldrank.live.delays import Feed
from coldrank.live.features import LiveFeatures
from coldrank.live.others import OtherVersions
from coldrank.live.settling import is_unripe
from coldrank.live.store import Store
from coldrank.spec import Strict

log = logging.getLogger("coldrank")
_LEARNER, _DROPPED = "learner", "dropped"
HEARTBEAT_SECONDS, _SILENCE_SECONDS = 3, 15  # after the second, a learner counts as stopped
_WINDOWS_KEPT = 4


class _Heartbeat(Strict):
    at: float = 0
    position: int = 0  # up to which the learner needs no event any more


def note_learner(store: Store, position: int) -> None:
    with store.exclusive():
        store.keep({_LEARNER: _Heartbeat(at=time.time(), position=position).model_dump_json().encode()})


def dropped(store: Store) -> int:
    """The position up to which events may be gone that no model has learned. A checkpoint has their counts."""
    return int(store.record(_DROPPED) or 0)


def excess(store: Store, count: int, limit: int) -> int:
    """By how many events the log would be past its limit with `count` more."""
    head, backlog = store.standing()
    over = backlog.events + count - limit
    return over - _awaiting_clicks(store, head) if over > 0 else over


def _awaiting_clicks(store: Store, head: int) -> int:
    """The newest positions, which the limit leaves alone: those that are held, and the next few windows' worth."""
    return _WINDOWS_KEPT * (head - Feed.of(store).settled_to(head))


def make_room(store: Store, live: LiveFeatures, count: int, limit: int, others: OtherVersions) -> None:
    """Let go of the oldest events, so that `count` more fit.

    A learner that is running keeps those that it has yet to learn, so then this may raise `BacklogError`.
    """
    if is_unripe(Feed.of(store), live.snapshot):
        return
    learner = _Heartbeat.model_validate_json(store.record(_LEARNER) or b"{}")
    running = time.time() < learner.at + _SILENCE_SECONDS
    position = max(live.position - _awaiting_clicks(store, live.position) - max(limit * 9 // 10 - count, 0), 0)
    position = min(position, learner.position) if running else position
    if position > (checkpoints.position_of(live.snapshot, store) or 0) and not checkpoints.save(live, store):
        return
    others.checkpoint(store, lambda snapshot: position > (checkpoints.position_of(snapshot, store) or 0))
    if running:
        store.release(0, position, 0)
        if (waiting := store.backlog().events) and excess(store, count, limit) > 0:
            raise BacklogError(
                f"events: {waiting:,} are waiting for `coldrank learn` to catch up, and the limit is {limit:,}. "
                "Nothing was stored; send them again shortly"
            )
        return
    log.warning("No learner is running and %d events are stored, so the oldest are counted and then dropped", limit)
    with store.exclusive():
        store.keep({_DROPPED: b"%d" % max(position, dropped(store))})
    store.release(position, position, time.time() + 1)
