"""Each event's counters as they stood when it arrived."""

import numpy as np

from coldrank.features.hashing import tuples
from coldrank.features.values import Columns
from coldrank.live.events import Events
from coldrank.live.features import LiveFeatures
from coldrank_training.data.timeline import running_counts

_LONGEST_TIE = 200_000


def counters_at_arrival(overlay: LiveFeatures, tie: Events | None, events: Events) -> Columns:
    """An event sees all that arrived before it, but for the unbroken run of events with its very time.

    For events that come in order of time, those are the values of offline training. `overlay` has counted everything
    before `events`, and `tie` is the run of equal times that it counted last.
    """
    both = Events.stack([tie, events]) if tie else events
    times, skipped = both.facts["time"], len(both) - len(events)
    ticks = np.cumsum(np.r_[False, times[1:] != times[:-1]])
    found = {}
    for side, counters in overlay.snapshot.encoder.counters.items():
        for name, before in overlay.counted(side, events.columns).items():
            keys = tuples([both.columns[operand] for operand in counters[name]])
            found[name] = before.copy()
            for at, fact in enumerate(("click", "view")):
                found[name][:, at] += running_counts(keys, both.facts[fact], ticks)[0][skipped:, 0]
                if skipped:  # the line above and the overlay have both counted the tie
                    counted = running_counts(keys[:skipped], both.facts[fact][:skipped], ticks[:skipped])[1]
                    found[name][:, at] -= counted.read(keys[skipped:])[:, 0]
    return found


def last_tie(tie: Events | None, events: Events) -> Events:
    both = Events.stack([tie, events]) if tie else events
    times = both.facts["time"]
    start = int(np.flatnonzero(times != times[-1]).max(initial=-1)) + 1
    return both.take(np.arange(max(start, len(both) - _LONGEST_TIE), len(both)))
