"""Dividing a round's events into examples to learn from, and impressions that are held out for the gate."""

from typing import NamedTuple

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.values import Array
from coldrank.live.delays import Feed
from coldrank.live.features import LiveFeatures
from coldrank.live.outcomes import is_late_label, largest, raised, with_late_labels
from coldrank.live.settling import window_of
from coldrank.live.store import Store
from coldrank.spec import Data
from coldrank_training.online.drawing import Drawer
from coldrank_training.online.remembered import Remembered
from coldrank_training.online.staleness import LaggingStore, delay_of

_MOST_HELD_OUT = 5000


class Division(NamedTuple):
    cut: int  # the events before this one are done with after the round
    examples: Events  # impressions, and the labels that came after their impression had been learned
    held_out: Events  # impressions, with their labels as far as they are known by now


def lags(encoder: Encoder) -> bool:
    """Whether a model was trained on counters as stale as a server's, and not on those just before each event."""
    return not encoder.spec.data.label or any(encoder.timed.values())


def divide(features: LiveFeatures, events: Events, admitted: Array, store: Store, label_window: float) -> Division:
    """Each event gets the counters that those before it left."""
    events = _with_vectors(events.with_columns(events.columns | features.with_events(events)[0]), features)
    data, delays = features.snapshot.spec.data, _delays(events, store)
    cut, newest = _newest(events, admitted)
    learned, late = _with_own_labels(events.take(slice(cut)), data)
    views, clicks, ids = learned.views, ~learned.views & learned["label"], learned["id"]
    together = set(ids[views]) & set(ids[clicks])
    with_impression = (delays[:cut] <= label_window) | np.array([name in together for name in ids], bool)
    wanted = (views | (clicks & ~with_impression) | late) & admitted[:cut]  # so that a click is learned once
    examples = learned.with_facts(label=(views & with_impression) | clicks).take(wanted)
    held_out = events.take(newest).with_facts(label=np.isfinite(delays[newest]))
    return Division(cut, examples, with_late_labels(held_out, data, store))


def _with_vectors(events: Events, features: LiveFeatures) -> Events:
    return events.with_columns(features.snapshot.with_vector_features(events.columns))


def _with_own_labels(events: Events, data: Data) -> tuple[Events, Array]:
    """Each impression with the late labels that are among these events, and a mask of the other late labels."""
    if not (late := is_late_label(events)).any():
        return events, late
    shown, labels = set(events["id"][events.views]), largest(data, events.take(late), events["id"])
    merged = raised(events, {name: np.where(events.views[:, None], each, np.nan) for name, each in labels.items()})
    return merged, late & np.array([name not in shown for name in events["id"]], bool)


def divide_lagging(
    features: LiveFeatures, events: Events, admitted: Array, store: Store, lagging: LaggingStore, remembered: Remembered
) -> tuple[Division, LaggingStore]:
    """For a model that `lags`.

    A click that comes after its impression was learned is only counted. By then the impression has moved the timed
    features, so a correction would teach the model about other values than those that it had scored. Further labels
    may take far longer than impressions are held, so those are corrected for, with the values that are `remembered`.
    """
    data, (cut, newest) = features.snapshot.spec.data, _newest(events, admitted)
    clicked = np.isfinite(_delays(events, store))
    learned, late = _with_own_labels(events.take(slice(cut)), data)
    examples = learned.with_facts(label=clicked[:cut]).take(learned.views & admitted[:cut])
    held_out = with_late_labels(events.with_facts(label=clicked).take(newest), data, store)
    if not data.label:
        drawer = Drawer(features.snapshot, events, features.position)
        examples, held_out = drawer.examples(examples), drawer.held_out(held_out)
    # The lagging store follows only the events, so it lacks the vectors that have been written since it began.
    examples, held_out = _with_vectors(examples, features), _with_vectors(held_out, features)
    delay = delay_of(events, window_of(Feed.of(store), features.snapshot))
    examples, lagging = lagging.knowing(events.take(slice(cut))).as_seen(examples, delay)
    held_out, _ = lagging.knowing(events.take(slice(cut, None))).as_seen(held_out, delay)
    corrections = remembered.as_learned(learned.take(late))
    remembered.add(examples, features.snapshot.encoder)
    if corrections is not None:
        examples = Events.stack([examples, corrections]) if len(examples) else corrections
        examples = examples.take(np.argsort(examples["position"], kind="stable"))
    return Division(cut, examples, held_out), lagging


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
