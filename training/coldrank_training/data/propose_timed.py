"""The timed features that `coldrank init` proposes, with half-lives that suit the log."""

import numpy as np

from coldrank.features.stamps import SECOND
from coldrank.features.values import MISSING, Array
from coldrank.spec import Clock, Counter, Data, Feature, History, Related, Section
from coldrank.spec.durations import UNITS, seconds_of
from coldrank_training.auc import Auc
from coldrank_training.data.profile import Profile

Proposal = tuple[Section, str, Feature]
_ROUND = "1m 2m 5m 10m 30m 1h 3h 6h 12h 1d 2d 4d 7d 14d 30d 60d 120d 365d".split()  # noqa: SIM905
_LEAST_MOMENTS = 10  # distinct times, below which a log shows no course of events
_SHORTEST_SHARE = 1 / 400  # of the log's span, for the shortest half-life
_LEAST_REPEATS = 20
_NEW_SHARE = 0.05  # of the rows in the last tenth of a log, whose items are new by then
_STEPS, _PRIOR_VIEWS, _LEAST_GAIN = 200, 10, 0.002  # of the trial of click rates; the gain is in AUC
_RELATED_LENGTHS = (20, 50, 100, 200)


def timed_proposals(data: Data, groups: list[str], log: Profile) -> list[Proposal]:
    """`groups` are columns that sort the items into a few kinds."""
    assert log.times is not None
    moments = np.unique(log.times) / SECOND
    if len(moments) < _LEAST_MOMENTS:
        return []
    span, tick = float(np.ptp(np.quantile(log.times, [0.01, 1]))) / SECOND, float(np.median(np.diff(moments)))
    lives = _half_lives(max(span * _SHORTEST_SHARE, tick), span, 4 if data.label else 5)
    user, item, found = data.user_id, data.item_id, list[Proposal]()
    if data.label and span >= 2 * UNITS["d"] and tick < UNITS["h"]:
        found.append(("context", "hour_of_day", Clock(clock="hour")))
    if data.label and span >= 3 * UNITS["w"] and tick <= UNITS["d"]:
        found.append(("context", "day_of_week", Clock(clock="weekday")))
    if item and (not data.label or not log.is_short or _items_change(log, log.ids[item].codes, lives)):
        found.append(("item", f"{item}_trend", Counter(counter=(item,), half_lives=lives)))
    if user:
        found.append(("user", f"{user}_activity", Counter(counter=(user,), half_lives=lives)))
        found += [
            ("cross", f"{user}_by_{name}", Counter(counter=(user, name), half_lives=lives[-2:])) for name in groups
        ]
    if user and item:
        users, items = log.ids[user].values[:, 0], log.ids[item].values[:, 0]
        # In a log of positives it also tells a model that nobody takes an item twice.
        if not data.label or _repeats(users, items, log.times) >= _LEAST_REPEATS:
            found.append(("cross", f"{user}_by_{item}", Counter(counter=(user, item), half_lives=lives)))
        if not data.label:
            related = Related(related=item, length=_usual_length(users, items), half_lives=lives[1::2])
            found += [("cross", f"related_{item}", related), ("user", f"recent_{item}", History(history=item))]
    return found


def _half_lives(shortest: float, longest: float, count: int) -> tuple[str, ...]:
    """Round lengths of time, in even ratios."""
    lengths = np.log([seconds_of(each) for each in _ROUND])
    wanted = np.linspace(np.log(shortest), np.log(max(longest, 4 * shortest, 240)), count)
    return tuple(_ROUND[at] for at in np.unique(np.abs(wanted[:, None] - lengths).argmin(axis=1)))


def _items_change(log: Profile, items: Array, lives: tuple[str, ...]) -> bool:
    """Whether new items keep coming, or an item's recent click rate predicts better than its rate over all time.

    Where neither holds, an item's embedding says all that its counter could, and the counter adds only noise. This
    takes the whole log to tell, so a long log gets the counter in any case.
    """
    assert log.times is not None
    assert log.labels is not None
    steps = np.array_split(np.argsort(log.times, kind="stable"), min(_STEPS, len(items)))
    earlier, later = np.concatenate(steps[: len(steps) * 9 // 10]), np.concatenate(steps[len(steps) * 9 // 10 :])
    if np.isin(items[later], items[earlier], invert=True).mean() > _NEW_SHARE:
        return True
    half_lives = np.array([*map(seconds_of, lives), np.inf])[:, None] * SECOND
    (clicks, views), rates = np.zeros((2, len(half_lives), items.max() + 1)), np.empty((len(half_lives), len(items)))
    now = log.times.min()
    for rows in steps:
        rates[:, rows] = (clicks[:, items[rows]] + _PRIOR_VIEWS * log.labels.mean()) / (
            views[:, items[rows]] + _PRIOR_VIEWS
        )
        kept, now = np.exp2((now - log.times[rows[-1]]) / half_lives), log.times[rows[-1]]
        clicks = clicks * kept + np.bincount(items[rows], log.labels[rows], clicks.shape[1])
        views = views * kept + np.bincount(items[rows], minlength=views.shape[1])
    *recent, overall = (Auc(log.labels, each).overall() for each in rates)
    return max(recent) > overall + _LEAST_GAIN


def _repeats(users: Array, items: Array, times: Array) -> int:
    """How often a user meets an item again at a later time."""
    rows = np.unique(np.c_[users, items, times][users != MISSING], axis=0)
    return len(rows) - len(np.unique(rows[:, :2], axis=0))


def _usual_length(users: Array, items: Array) -> int:
    """Enough for the distinct items of nine users in ten."""
    counts = np.unique(np.unique(np.c_[users, items], axis=0)[:, 0], return_counts=True)[1]
    return next((length for length in _RELATED_LENGTHS if length >= np.quantile(counts, 0.9)), _RELATED_LENGTHS[-1])
