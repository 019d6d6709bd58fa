"""The baselines that need no model: an item's click rate for the rows of a log, and its recent clicks for a catalog."""

from collections.abc import Iterable, Iterator

import numpy as np

from coldrank.bundle.activity import Activity, Period
from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank_training.data.key_counts import KeyCounts
from coldrank_training.data.log import StoredLog
from coldrank_training.data.queue import Queue
from coldrank_training.data.strays import early_time, sampled_times

_PRIOR_VIEWS = 20
_HALF_LIVES = 30  # in the time that a log spans
_ONE_CLICK = 2**30  # faded clicks are summed as integers


def activity_of(spec: Spec, log: StoredLog, earlier: Activity | None = None) -> Activity:
    """With that of an `earlier` log added, whose half-life it keeps."""
    user_id, item_id, period = spec.data.user_id, spec.data.item_id, _period(log)
    users, items = KeyCounts(1), KeyCounts(3)
    if earlier:
        if period.newest is not None and earlier.period.newest is not None:
            period = Period(newest=max(period.newest, earlier.period.newest), half_life=earlier.period.half_life)
        fading = _fading(period, np.array(earlier.period.newest))
        users.count(earlier.users)
        items.add(earlier.items, np.rint(earlier.totals * [1, 1, _ONE_CLICK * fading]).astype(np.int64))
    for part in log.only([name for name in (user_id, item_id) if name]):
        if user_id:
            users.count(part.columns[user_id][:, 0])
        faded = np.rint(_ONE_CLICK * part["label"] * _fading(period, part.times)).astype(np.int64)
        items.add(_items(spec, part), np.c_[part["label"], part.views, faded])
    (known, _), (keys, totals) = users.totals(), items.totals()
    return Activity(known[known != MISSING], keys, totals / [1, 1, _ONE_CLICK], period)


def _items(spec: Spec, log: Events) -> Array:
    """Without an item id, all rows are of one item."""
    return log.columns[spec.data.item_id][:, 0] if spec.data.item_id else np.zeros(len(log), np.int64)


def _period(log: StoredLog) -> Period:
    """The span leaves out the oldest 1% of the rows, which may have stray times."""
    if not len(times := sampled_times(log)):
        return Period()
    newest = int(times[-1])
    return Period(newest=newest, half_life=max(newest - early_time(times), 1) / _HALF_LIVES)


def _fading(period: Period, times: Array | None) -> Array | float:
    if times is None or period.newest is None or period.half_life is None:
        return 1.0
    return np.asarray(np.exp2((times - period.newest) / period.half_life))


def _totals(activity: Activity, items: Array) -> Array:
    return np.asarray(np.vstack([activity.totals, np.zeros(3)])[KeyIndex(activity.items).find(items)])


def click_rates(
    spec: Spec,
    activity: Activity,
    log: Events,
    fed: Events | None = None,
    delay: int = 0,
    earlier: KeyCounts | None = None,
) -> Array:
    """Per row: its item's click rate, smoothed towards the overall rate.

    The events of `fed`, which are in order of time, count once they are over `delay` microseconds old. `earlier`
    has the clicks and views of further events, which count for every row.
    """
    items = _items(spec, log)
    clicks, views, _ = _totals(activity, items).T
    if earlier is not None:
        clicks, views = np.array([clicks, views]) + earlier.read(items).T
    if fed is not None:
        codes = np.unique(np.r_[items, _items(spec, fed)], return_inverse=True)[1] * (len(fed) + 1)
        order = np.argsort(places := codes[len(log) :] + np.arange(len(fed)))
        arrived = np.searchsorted(fed["time"], log["time"] - delay)
        start, stop = (np.searchsorted(places[order], codes[: len(log)] + each) for each in (0, arrived))
        sums = np.r_[0, np.cumsum(fed["label"][order])]
        clicks, views = clicks + sums[stop] - sums[start], views + stop - start
    overall = activity.totals[:, 0].sum() / activity.totals[:, 1].sum()
    rates = (clicks + _PRIOR_VIEWS * overall) / (views + _PRIOR_VIEWS)
    return np.asarray(rates / (rates + (1 - rates) / spec.data.negative_rate))


def with_click_rates(
    spec: Spec, activity: Activity, parts: Iterable[Events], fed: Iterable[Events] = (), delay: int = 0
) -> Iterator[Events]:
    """Each part with its `click_rates` as the fact `baseline`. With feedback, both are in order of time."""
    earlier, queue = KeyCounts(2), Queue(fed)
    for part in parts:
        arrived = [] if part.times is None else list(queue.before(int(part.times[-1]) - delay))
        lately = Events.stack(arrived) if arrived else None
        yield part.with_facts(baseline=click_rates(spec, activity, part, lately, delay, earlier))
        for events in arrived:
            earlier.add(_items(spec, events), np.c_[events["label"], events.views])


def recent_clicks(activity: Activity, catalog: KeyIndex) -> Array:
    """Per item of the catalog."""
    return _totals(activity, catalog.keys)[:, 2]


def recent_clicks_before(
    spec: Spec, activity: Activity, catalog: KeyIndex, fed: Iterable[Events], moments: Array
) -> Iterator[Array]:
    """`recent_clicks` with the events of `fed` that precede each of the `moments`. Both are in order of time."""
    recent, period, queue = recent_clicks(activity, catalog), activity.period, Queue(fed)
    for moment in moments.tolist():
        for events in queue.before(moment):
            later = period.model_copy(update={"newest": max(int(events["time"].max()), period.newest or 0)})
            rows, added = catalog.find(_items(spec, events)), events["label"] * _fading(later, events["time"])
            faded = recent * _fading(later, np.array(period.newest))
            recent, period = faded + np.bincount(rows + 1, added, len(catalog) + 1)[1:], later
        yield recent
