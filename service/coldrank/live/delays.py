"""How late a feed's clicks are, and so how long an impression has to wait until its label can be trusted."""

import math
from typing import Self

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank.live.bots import Busiest
from coldrank.live.store import Batch, Store
from coldrank.spec import Strict

RECORD = "feed"
LONGEST_WINDOW = 24 * 3600.0  # seconds
_EDGES = np.geomspace(0.01, 4 * LONGEST_WINDOW, 151)  # of the histogram of delays; each is 12% above the last
_COVERED = 0.97  # of the late clicks, by the window
_LEAST_LATE = 20  # clicks, before their delays say anything
_LATE_SHARE = 0.02  # of all clicks, below which the late ones are not worth waiting for
_RECENT_CLICKS = 200  # that are expected in the span of the recent counts
_NEARLY_ALL, _ENOUGH_CLICKS = 0.9, 100  # of the expected clicks, and how many must be expected for that to tell
_HALF_LIFE = 7 * 24 * 3600.0  # of the other counts


class Feed(Strict):
    """What the live state knows of its feedback. Times are seconds on the feed's own clock.

    That clock is the newest event's time, but never later than the wall clock, and it runs on between writes. So a log
    that is replayed faster than it happened has the delays that it had then.
    """

    clock: float = 0
    wall: float = 0  # the wall clock at that moment
    started: float = 0  # the clock at the first write
    was_complete: bool = False  # whether its prompt clicks were ever nearly all that the training log leads to expect
    impressions: float = 0
    prompt_clicks: float = 0  # that came together with their impression
    late_clicks: tuple[float, ...] = (0,) * len(_EDGES)  # by delay, up to each edge
    recent_impressions: float = 0  # these three show a change in the delays long before the others do
    recent_prompt_clicks: float = 0
    recent_late_clicks: tuple[float, ...] = (0,) * len(_EDGES)
    busiest: Busiest = Busiest()
    first_late: float | None = None  # when the earliest impression arrived that got a late click
    last_unheld: float = 0  # when an impression was last counted on arrival
    settled: int = 0  # no impression up to this position is still held
    held: int = 0  # the position of the last impression that was held

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls.model_validate_json(store.record(RECORD) or b"{}")

    def record(self) -> dict[str, bytes]:
        return {RECORD: self.model_dump_json().encode()}

    def settled_to(self, head: int) -> int:
        """The position up to which no impression is held."""
        return head if self.held <= self.settled else self.settled

    def at(self, now: float, newest: float = 0, arriving: int = 0) -> Self:
        """At the wall time `now`, when the `newest` event has this time and so many impressions are `arriving`."""
        clock = max(self.clock + max(now - self.wall, 0) if self.wall else 0, min(newest, now))
        kept = 0.5 ** ((clock - self.clock) / _HALF_LIFE)
        recent = math.exp(-arriving * self._usual_rate() / _RECENT_CLICKS)
        return self.model_copy(
            update={
                "clock": clock,
                "wall": now,
                "started": self.started if self.wall else clock,
                "impressions": kept * self.impressions,
                "prompt_clicks": kept * self.prompt_clicks,
                "late_clicks": tuple(kept * count for count in self.late_clicks),
                "recent_impressions": recent * self.recent_impressions,
                "recent_prompt_clicks": recent * self.recent_prompt_clicks,
                "recent_late_clicks": tuple(recent * count for count in self.recent_late_clicks),
            }
        )

    def _usual_rate(self) -> float:
        return (self.prompt_clicks + sum(self.late_clicks)) / max(self.impressions, 1)

    def with_late_clicks(self, shown: Array) -> Self:
        """`shown` is when each one's impression arrived."""
        if not len(shown):
            return self
        bins = np.minimum(np.searchsorted(_EDGES, self.clock - shown), len(_EDGES) - 1)
        counts = np.bincount(bins, minlength=len(_EDGES))
        return self.model_copy(
            update={
                "late_clicks": tuple((counts + self.late_clicks).tolist()),
                "recent_late_clicks": tuple((counts + self.recent_late_clicks).tolist()),
                "first_late": min(float(shown.min()), math.inf if self.first_late is None else self.first_late),
            }
        )

    def with_impressions(self, new: Events, write: Batch, held: bool) -> Self:
        clicks = int(new["label"].sum())
        changes = {
            "impressions": self.impressions + len(new),
            "prompt_clicks": self.prompt_clicks + clicks,
            "recent_impressions": self.recent_impressions + len(new),
            "recent_prompt_clicks": self.recent_prompt_clicks + clicks,
        }
        if held:
            changes |= {"settled": self.settled_to(write.start), "held": write.end}
        elif len(new):
            changes["last_unheld"] = self.clock
        return self.model_copy(update=changes)

    def checked(self, click_rate: float) -> Self:
        is_complete = click_rate * self.impressions >= _ENOUGH_CLICKS and not self._lacks_clicks(click_rate)
        return self.model_copy(update={"was_complete": True}) if is_complete else self

    def _lacks_clicks(self, click_rate: float) -> bool:
        return self.prompt_clicks < _NEARLY_ALL * click_rate * self.impressions

    def is_short(self, click_rate: float) -> bool:
        """Whether it has always had too few clicks, and is too young to show whether they are late or just rarer."""
        return not self.was_complete and self.clock - self.started < LONGEST_WINDOW and self._lacks_clicks(click_rate)

    def window(self, click_rate: float) -> float:
        """How long an impression waits. It is zero if labels come with their impressions.

        While the feed is too young to show where its delays end, it is the longest there is. `click_rate` is that of
        the training log: a feed with far fewer clicks is taken to owe some, and needs more evidence.
        """
        late, expected = np.array(self.late_clicks), click_rate * self.impressions
        clicks = self.prompt_clicks + late.sum()
        if late.sum() < max(_LEAST_LATE, _LATE_SHARE * clicks) or self.first_late is None:
            owed = expected >= 50 and clicks < expected / 2 and late.sum() >= 0.1 * self.prompt_clicks
            return LONGEST_WINDOW if owed else 0.0
        # Few impressions are old enough to have had a long delay, so each such click stands for more (Kaplan-Meier).
        age = max(self.clock - self.first_late, _EDGES[0])
        late /= np.maximum(1 - _EDGES / age, 0.2)
        clicks = self.prompt_clicks + late.sum()
        still_coming = late[0.4 * age < _EDGES].sum() / clicks
        if still_coming > (0.1 if clicks >= 0.8 * expected else 0.01):
            return LONGEST_WINDOW
        recent = np.array(self.recent_late_clicks)
        if self.recent_prompt_clicks + recent.sum() < self._usual_rate() * self.recent_impressions / 2:
            return LONGEST_WINDOW  # the clicks have stalled, or have become later
        return min(max(_quantile(late, _COVERED), _quantile(recent, 0.9)), LONGEST_WINDOW)


def _quantile(delays: Array, share: float) -> float:
    return float(_EDGES[np.searchsorted(delays.cumsum(), share * delays.sum())])
