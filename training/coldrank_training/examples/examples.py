"""A dataset's examples: its training rows and its held-out rows, with the feature store that they leave."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from coldrank.bundle.activity import Activity
from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.hashing import uniform
from coldrank.features.stamps import SECOND
from coldrank.features.store import FeatureStore
from coldrank.features.values import Array
from coldrank.spec import Spec, is_timed
from coldrank.spec.durations import seconds_of
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.strays import check_newest, sampled_times, true_start
from coldrank_training.data.timeline import Timeline, empty_store, time_span
from coldrank_training.evaluation.popularity import activity_of
from coldrank_training.examples import positives
from coldrank_training.examples.negatives import Sampler
from coldrank_training.examples.replay import END, Replay, as_seen, with_neighbours

_STALE_SHARE = 0.3  # of the requests see a store that has had no feedback for up to the horizon
_TIMELESS_SHARE = 0.3  # of the requests do not say what time it is
_STEP_ROWS, _LEAST_STEP_ROWS, _LEAST_STEPS, _MOST_STEPS = 300, 30, 400, 3000
_LIVE_DELAY = 600 * SECOND  # the others see feedback that is up to this late


def delays_within(horizon: int, times: Array) -> Array:
    """How late the feedback is for requests at these times. It looks random, and follows from the time alone."""
    draws = uniform(times, 1)
    stale, live = horizon * (draws / _STALE_SHARE) ** 2, min(_LIVE_DELAY, horizon) * (1 - draws) / (1 - _STALE_SHARE)
    return np.where(draws < _STALE_SHARE, stale, live).astype(np.int64)


def is_replayed(spec: Spec) -> bool:
    """Whether rows are made by stepping through the log, and not taken from it as they are."""
    return not spec.data.label or any(map(is_timed, spec.all_features().values()))


@dataclass(frozen=True)
class Examples:
    """Where a spec has timed features or no label, held-out rows are made as the training rows are, and carry their own
    features. Otherwise they are raw, and are scored with the store as training left it."""

    dataset: Dataset
    train: StoredLog
    held: dict[str, Events]  # by split
    store: FeatureStore  # after the last training event, with every feature of the spec
    horizon: int | None = None  # in microseconds

    @classmethod
    def of(cls, spec: Spec, dataset: Dataset) -> "Examples":
        prior = dataset.train.clicks / dataset.train.views if spec.data.label else 0.5
        store = empty_store(spec, dataset.users, dataset.trained_items, prior)
        if not is_replayed(spec):
            timeline = Timeline.of(spec, dataset.train, dataset.users)
            store = replace(store, users=timeline.users, counts=timeline.counts, newest=time_span(dataset.train)[1])
            return cls(dataset, timeline.log, {}, store).with_held_out()
        check_newest(dataset.every_row, spec.data.time)
        horizon = _horizon(spec, dataset)
        train, store = _learned(store, dataset.train, dataset.train, horizon)
        return cls(dataset, train, {}, store, horizon).with_held_out()

    def with_held_out(self) -> "Examples":
        held = {"valid": self.dataset.valid} | ({"test": self.dataset.test} if self.dataset.test else {})
        if is_replayed(self.store.spec):
            held = {split: self._held_out(split, rows) for split, rows in held.items()}
        return replace(self, held=held)

    @cached_property
    def activity(self) -> Activity:
        return activity_of(self.store.spec, self.dataset.train)

    def after_held_out(self) -> tuple[StoredLog, FeatureStore]:
        """The held-out events as training rows, and the store after them, where the spec `is_replayed`."""
        dataset, store, horizon = self.dataset, self.store, self.horizon or 1
        if store.spec.data.label or store.newest is None or np.median(sampled_times(dataset.held_out)) > store.newest:
            return _learned(store, dataset.held_out, dataset.every_row, horizon)
        # These positives lie among the training rows, as those of a split per user do. The store cannot go back to
        # their moments, so they are learned as they were validated: as what the users took next.
        later = StoredLog.of(part.with_facts(time=store.newest + 1) for part in dataset.held_out)
        rows, _ = _learned(store, later, StoredLog.chain([dataset.train, later]), horizon)
        return rows, _at_the_end(Replay(store, _in_order(dataset.held_out)))

    def _held_out(self, split: str, rows: Events) -> Events:
        dataset, spec = self.dataset, self.store.spec
        given = [StoredLog.of([rows])] if split == "test" and spec.data.test else []
        later = StoredLog.chain([dataset.held_out, *given])
        store = self.store if split == "valid" else replace(self.store, items=dataset.items)
        replay = Replay(store, _in_order(later))
        if spec.data.label:
            # A user's AUC compares their rows, which is fair only if none has seen the label of another.
            delays, user_id = partial(delays_within, self.horizon or 1), spec.data.user_id
            return as_seen(replay, [rows], delays, _step_rows(dataset.train), together=user_id).read()
        store = store if rows.times is None or split == "valid" else with_neighbours(replay.before(rows.times.min()))
        return frozen_requests(store, dataset.every_row, rows)


def frozen_requests(store: FeatureStore, past: StoredLog, rows: Events) -> Events:
    """For a log of positives: requests that are answered by this store, and whose positives are among `rows`."""
    share = positives.MOST_EVENTS / len(past)
    events = positives.some_users(past, store.spec.data.user_id, share)
    if events.times is not None and store.newest is not None:
        events = events.take(events.times <= store.newest)
    return positives.held_out_rows(Sampler(store, Events.stack([events, rows])), rows, store)


def _step_rows(log: StoredLog) -> int:
    """Small steps keep the features fresh, and each takes a few milliseconds."""
    return max(min(_STEP_ROWS, len(log) // _LEAST_STEPS), len(log) // _MOST_STEPS, _LEAST_STEP_ROWS)


def _in_order(log: StoredLog) -> Iterator[Events]:
    """A log without times moves no feature."""
    return (part for part in log.in_time_order() if part.times is not None)


def _learned(store: FeatureStore, log: StoredLog, whole: StoredLog, horizon: int) -> tuple[StoredLog, FeatureStore]:
    """The training rows of `log`, and the store after it. `whole` also has the events before it."""
    spec, replay = store.spec, Replay(store, _in_order(log), refresh=horizon / 2)
    if spec.data.label:
        parts = log.in_time_order() if spec.data.request_id else log  # so that a request lies within one part
        rows = as_seen(replay, parts, partial(delays_within, horizon), _step_rows(whole), timeless=_TIMELESS_SHARE)
    else:
        share = positives.MOST_EVENTS / len(whole)
        own = positives.some_users(log, spec.data.user_id, share)
        known = own if whole is log else positives.some_users(whole, spec.data.user_id, share)
        first_cut = None if store.newest is None else store.newest + 1
        rows = StoredLog.of(positives.training_rows(Sampler(store, known), own, replay, horizon, first_cut))
        if rows.clicks in (0, len(rows)):
            raise DataError(
                "no negatives can be drawn, since every user has taken every item. Give a longer log, a table of "
                "items, or data.label"
            )
    return rows, _at_the_end(replay)


def _at_the_end(replay: Replay[FeatureStore]) -> FeatureStore:
    return with_neighbours(replay.before(END).merged())


def _horizon(spec: Spec, dataset: Dataset) -> int:
    """By default, as far as the validation rows reach past the training rows, within a share of those rows' span."""
    if spec.train.horizon:
        return int(seconds_of(spec.train.horizon) * SECOND)
    (first, last), times = time_span(dataset.train), dataset.valid.times
    if first is None or last is None or times is None:
        return 1
    span = last - true_start(first, sampled_times(dataset.train))
    return max(int(np.clip(times.max() - last, span / 50, span / 4)), 1)
