"""Dividing a round's events into examples to learn from, and impressions that are held out for the gate."""

from typing import NamedTuple

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.values import Array
from coldrank.live.store import Store

_MOST_HELD_OUT = 5000


class Division(NamedTuple):
    cut: int  # the events before this one are done with after the round
    examples: Events  # impressions, and the clicks that came after their impression had been learned
    held_out: Events  # impressions, with their labels as far as they are known by now


def divide(events: Events, admitted: Array, store: Store, label_window: float) -> Division:
    """The newest quarter of the admitted impressions is held out, to be learned in the next round."""
    views, ids, delays = events.views, events["id"], _delays(events, store)
    shown = np.flatnonzero(views & admitted)
    newest = shown[len(shown) - min(len(shown) // 4, _MOST_HELD_OUT) :]
    cut = int(newest[0]) if len(newest) else len(events)
    together = set(ids[:cut][views[:cut]]) & set(ids[:cut][~views[:cut]])
    with_impression = (delays <= label_window) | [name in together for name in ids]  # so the click is learned once
    wanted = np.flatnonzero(((views | ~with_impression) & admitted)[:cut])
    examples = events.with_facts(label=with_impression | ~views).take(wanted)
    return Division(cut, examples, events.take(newest).with_facts(label=np.isfinite(delays[newest])))


def _delays(events: Events, store: Store) -> Array:
    """Seconds from each event's impression to its click, or infinity."""
    ids = events["id"].tolist()
    seen = store.seen_events(ids)
    later = [seen[name].delay if name in seen else None for name in ids]
    return np.where(events["label"], events["delay"], [np.inf if delay is None else delay for delay in later])
