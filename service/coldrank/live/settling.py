"""Settling the impressions that were held for their clicks.

Counting an impression before its click can have come would pull every click rate down. So where clicks are late, an
impression is stored as `held`, which counters and the learner pass over. Once it has waited out the feed's window, a
copy of it joins the event log with the labels that it has by then. A still later one is a correction, as always.
"""

import time
from collections.abc import Callable

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.live.delays import Feed
from coldrank.live.event_log import batch_of, events_of
from coldrank.live.features import LiveFeatures
from coldrank.live.outcomes import with_late_labels
from coldrank.live.store import Store

_MOST = 20_000  # events in one write


def click_rate_of(snapshot: FeatureSnapshot) -> float:
    """That of the training log, before any of its negatives were sampled away."""
    prior = snapshot.encoder.statistics.prior
    return prior / (prior + (1 - prior) / snapshot.spec.data.negative_rate)


def window_of(feed: Feed, snapshot: FeatureSnapshot) -> float:
    """Without a label, every event is complete when it arrives."""
    return feed.window(click_rate_of(snapshot)) if snapshot.spec.data.label else 0.0


def may_owe_clicks(feed: Feed, snapshot: FeatureSnapshot) -> bool:
    """Whether labels are being taken at their word, though the feed's first late clicks may be yet to come."""
    feed = feed.at(time.time())
    return bool(snapshot.spec.data.label) and not window_of(feed, snapshot) and feed.is_short(click_rate_of(snapshot))


def is_unripe(feed: Feed, snapshot: FeatureSnapshot) -> bool:
    """Whether clicks are still due for impressions that were stored before the feed showed how late its clicks are."""
    feed = feed.at(time.time())
    return feed.clock - feed.last_unheld < window_of(feed, snapshot)


def settle(store: Store, latest: Callable[[], LiveFeatures]) -> bool:
    """Settle some of the impressions that are due. True if there may be more."""
    feed = Feed.of(store)
    if feed.held <= feed.settled or not _due(store, feed, latest(), 1)[0]:
        return False
    with store.exclusive():
        feed, live = Feed.of(store), latest()
        position, parts = _due(store, feed, live, _MOST)
        if parts:
            events = Events.stack([live.read(part) for part in parts])
            events = with_late_labels(events, live.snapshot.spec.data, store)
            seen = store.seen_events(ids := events["id"].tolist())
            clicked = np.array([name in seen and seen[name].delay is not None for name in ids])
            positions = store.head() + 1 + np.arange(len(events))
            events = events.with_facts(label=clicked | events["label"], held=False, position=positions)
            store.append({}, batch_of(live.converter.stamped(events), time.time()))
        store.keep(feed.model_copy(update={"settled": max(position, feed.settled)}).record())
    return sum(map(len, parts)) >= _MOST


def _due(store: Store, feed: Feed, live: LiveFeatures, most: int) -> tuple[int, list[Events]]:
    """The position up to which writes are due, or 0, and about `most` of the held impressions in them."""
    feed, position, parts = feed.at(time.time()), 0, []
    before = feed.clock - window_of(feed, live.snapshot)
    for batch in store.batches(feed.settled):
        events = events_of(batch)
        held = events.take(events["held"] & events.views)
        if batch.end > feed.held or (len(held) and held["clock"][0] > before):
            break
        position, most = batch.end, most - len(held)
        parts += [held] if len(held) else []
        if most <= 0:
            break
    return position, parts
