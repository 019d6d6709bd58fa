"""The examples of a log of positives: requests at many moments of its past, each with what its user took next."""

from collections.abc import Iterator

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.hashing import uniform
from coldrank.features.store import FeatureStore
from coldrank.features.values import MISSING, Array
from coldrank_training.data.log import StoredLog
from coldrank_training.data.strays import true_start
from coldrank_training.examples.negatives import TRAINING, Draws, Sampler, Window, times_of
from coldrank_training.examples.replay import Replay

MOST_EVENTS = 3_000_000  # that requests are made of. A longer log gives those of a random share of its users
_WINDOWS = 100
_ROWS_PER_EVENT, _USUAL_ROWS = 16, 1_000_000  # that are drawn: so many for a short log, and 4 an event for a long one
_LATE_SHARE = 0.2  # of the windows start a while after the newest known event
_HELD_OUT = Draws(positives=10_000, own=100, popular=150, even=30)
_HELD_OUT_REQUESTS = 600


def some_users(log: StoredLog, user_id: str | None, share: float) -> Events:
    """All the events of about this share of the users, who are the same in every log."""

    def kept(part: Events) -> Events:
        keys = np.arange(len(part)) if user_id is None else part.columns[user_id][:, 0]
        return part.take(uniform(np.where(keys == MISSING, np.arange(len(part)), keys), 0) < share)

    return Events.stack([kept(part) for part in log])


def _windows(times: Array, horizon: int, first_cut: int | None) -> list[Window]:
    """By default, cuts start once there is a past. Near the end of the log, windows are shorter than the horizon.

    Where nothing happens for a whole horizon, as between the days of a log of dates, it counts from the next event.
    """
    end, random = int(times[-1]) + 1, np.random.default_rng(0)
    if times[0] == times[-1]:
        return [Window(end - 1, end - 1, end)] * _WINDOWS
    start = true_start(int(times[0]), times)
    first = start + min(horizon, end - start) // 2 if first_cut is None else first_cut
    cuts = np.linspace(first, max(end - horizon // 2, first), _WINDOWS).astype(np.int64)
    # A cut follows the last event before it at once, as the server's own clock does.
    cuts = np.where(cuts > times[0], times[np.maximum(np.searchsorted(times, cuts) - 1, 0)] + 1, cuts)
    waits = (random.random(_WINDOWS) < _LATE_SHARE) * random.random(_WINDOWS) * np.minimum(horizon, (end - cuts) / 2)
    starts = cuts + waits.astype(np.int64)
    nexts = times[np.minimum(np.searchsorted(times, starts), len(times) - 1)]
    ends = np.minimum(np.where(nexts < starts + horizon, starts, nexts) + horizon, end)
    return list(map(Window, cuts.tolist(), starts.tolist(), ends.tolist()))


def training_rows(
    sampler: Sampler, events: Events, replay: Replay[FeatureStore], horizon: int, first_cut: int | None = None
) -> Iterator[Events]:
    events = events.take(np.argsort(times_of(events), kind="stable"))
    times, requests, random = times_of(events), sampler.requests_of(events), np.random.default_rng(0)
    windows = _windows(times, horizon, first_cut)
    spans = [slice(*np.searchsorted(times, [each.start, each.end])) for each in windows]
    wanted = max(min(_ROWS_PER_EVENT * len(events), _USUAL_ROWS), 4 * len(events))
    share = wanted / sum(TRAINING) / max(sum(len(np.unique(requests[span])) for span in spans), 1)
    turns = uniform(requests, 1)
    for number, (window, span) in enumerate(zip(windows, spans, strict=True)):
        # Users take turns, so that the windows of one user overlap as little as they can.
        chosen = span.start + np.flatnonzero((turns[span] + number * share) % 1 < share)
        if len(chosen):
            rows = sampler.draw(events.take(chosen), window, TRAINING, random)
            length = 1.0 if times[0] == times[-1] else min((window.end - window.start) / horizon, 1.0)
            yield _completed(rows.with_facts(chance=rows["chance"] / length), replay.before(window.cut))


def held_out_rows(sampler: Sampler, events: Events, store: FeatureStore) -> Events:
    """Requests of users whom `store` knows, just after its newest event, with enough negatives to estimate ranks."""
    times, random = times_of(events), np.random.default_rng(0)
    cut = int(times.min()) if store.newest is None else store.newest + 1
    known = sampler.has_past(events, cut)
    events = events.take(known) if known.any() else events
    requests = sampler.requests_of(events)
    chosen = np.isin(requests, random.permutation(np.unique(requests))[:_HELD_OUT_REQUESTS])
    window = Window(min(cut, int(times.min())), cut, int(times.max()) + 1)
    return _completed(sampler.draw(events.take(chosen), window, _HELD_OUT, random), store)


def _completed(rows: Events, store: FeatureStore) -> Events:
    return rows.with_columns(store.completed(rows.columns, times=rows.times))
