"""Dividing a round's events into examples to learn from, and impressions that are held out for the gate."""

from typing import NamedTuple

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array
from coldrank.live.features import LiveFeatures
from coldrank.live.store import Store
from coldrank_training.online.drawing import Drawer
from coldrank_training.online.staleness import LaggingStore, delay_of

_MOST_HELD_OUT = 5000


class Division(NamedTuple):
    cut: int  # the events before this one are done with after the round
    examples: Events  # impressions, and the clicks that came after their impression had been learned
    held_out: Events  # impressions, with their labels as far as they are known by now


def lags(encoder: Encoder) -> bool:
    """Whether a model was trained on counters as stale as a server's, and not on those just before each event."""
    return not encoder.spec.data.label or any(encoder.timed.values())


def divide(features: LiveFeatures, events: Events, admitted: Array, store: Store, label_window: float) -> Division:
    """Each event gets the counters that those before it left."""
    events = events.with_columns(events.columns | features.with_events(events)[0])
    views, ids, delays = events.views, events["id"], _delays(events, store)
    cut, newest = _newest(events, admitted)
    together = set(ids[:cut][views[:cut]]) & set(ids[:cut][~views[:cut]])
    with_impression = (delays <= label_window) | [name in together for name in ids]  # so the click is learned once
    wanted = np.flatnonzero(((views | ~with_impression) & admitted)[:cut])
    examples = events.with_facts(label=with_impression | ~views).take(wanted)
    return Division(cut, examples, events.take(newest).with_facts(label=np.isfinite(delays[newest])))


def divide_lagging(
    features: LiveFeatures, events: Events, admitted: Array, store: Store, lagging: LaggingStore, window: float
) -> tuple[Division, LaggingStore]:
    """For a model that `lags`. Impressions wait `window` seconds for their clicks.

    A click that comes after its impression was learned is only counted. By then the impression has moved the timed
    features, so a correction would teach the model about other values than those that it had scored.
    """
    cut, newest = _newest(events, admitted)
    labelled = events.with_facts(label=np.isfinite(_delays(events, store)))
    examples, held_out = labelled.take(np.flatnonzero((events.views & admitted)[:cut])), labelled.take(newest)
    if not features.snapshot.spec.data.label:
        drawer = Drawer(features.snapshot, events, features.position)
        examples, held_out = drawer.examples(examples), drawer.held_out(held_out)
    delay = delay_of(events, window)
    examples, lagging = lagging.knowing(events.take(slice(cut))).as_seen(examples, delay)
    held_out, _ = lagging.knowing(events.take(slice(cut, None))).as_seen(held_out, delay)
    return Division(cut, examples, held_out), lagging.merged()


def _newest(events: Events, admitted: Array) -> tuple[int, Array]:
    """The cut, and the places of the newest quarter of the admitted impressions, which are learned in the next round.

    The gate leaves out those whose request began before the cut.
    """
    shown = np.flatnonzero(events.views & admitted)
    newest = shown[len(shown) - min(len(shown) // 4, _MOST_HELD_OUT) :]
    cut = int(newest[0]) if len(newest) else len(events)
    if (requests := events.requests) is not None:
        newest = newest[~np.isin(requests[newest], requests[:cut])]
    return cut, newest


def _delays(events: Events, store: Store) -> Array:
    """Seconds from each event's impression to its click, or infinity."""
    ids = events["id"].tolist()
    seen = store.seen_events(ids)
    later = [seen[name].delay if name in seen else None for name in ids]
    return np.where(events["label"], events["delay"], [np.inf if delay is None else delay for delay in later])
