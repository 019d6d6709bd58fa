"""The labels after the first, which may come long after their impression, as a purchase does.

An impression has the largest value that was ever sent for each. When a label rises, the event log gets a row that
repeats the impression, with the labels as they are now and as they were. That row is neither a view nor a click.
"""

from contextlib import suppress

import numpy as np
import orjson
import pyarrow as pa

from coldrank.events.batch import Events
from coldrank.events.labels import parse_outcome
from coldrank.features.values import Array, BadValue, Columns
from coldrank.live.event_log import events_at
from coldrank.live.store import Store
from coldrank.spec import Data

# The store knows an impression's last such row under its id with this in front, which no `event_id` may start with.
LATE_PREFIX = "\x1f"
_LATE_LABELS = "late labels"  # the record with the names of those that have ever come late


def before(name: str) -> str:
    """The column that has a label's value from before a row. It is 0 on an impression."""
    return f"before:{name}"


def is_late_label(events: Events) -> Array:
    """bool [n]."""
    return np.asarray(~events.views & ~events["label"])


def has_further_label(data: Data, events: Events) -> Array:
    """bool [n]: the rows that give any a value."""
    given = [~np.isnan(events.columns[name][:, 0]) for name in data.further_labels if name in events.columns]
    return np.asarray(np.any([np.zeros(len(events), bool), *given], axis=0))


def outcome_columns(data: Data, events: Events) -> Columns:
    """Those that a model reads of stored events, which one with other labels may have written."""
    columns = {name: _outcome(data, name, events) for name in data.outcomes}
    for name in data.further_labels:
        unchanged = np.where(events.views[:, None], np.float32(0), columns[name])
        columns[before(name)] = events.columns.get(before(name), unchanged)
    return columns


def _outcome(data: Data, name: str, events: Events) -> Array:
    if (kept := events.columns.get(name)) is not None and kept.dtype == np.float32:
        return kept if name == data.position else np.nan_to_num(kept)  # in a write, NaN is a label that is left out
    with suppress(KeyError, BadValue):
        return parse_outcome(data, name, events.values[name])
    return np.full((len(events), 1), np.nan if name == data.position else 0, np.float32)


def as_before(late: Events, data: Data) -> Events:
    """Late clicks and late labels, with the labels that their impressions had until then."""
    earlier = {name: late.columns[before(name)] for name in data.further_labels}
    return late.with_columns(late.columns | earlier).with_facts(label=False)


def largest(data: Data, events: Events, ids: Array) -> Columns:
    """Per further label: for each of `ids`, its largest value among the events with that id, or NaN."""
    columns = {name: np.full((len(ids) + 1, 1), np.nan, np.float32) for name in data.further_labels}
    if columns:  # the last row takes the other events, and of an id that is there twice, the later place counts
        places = {name: at for at, name in enumerate(ids.tolist())}
        owners = np.array([places.get(name, len(ids)) for name in events["id"].tolist()], np.int64)
        for name in columns.keys() & events.columns.keys():
            np.fmax.at(columns[name], owners, events.columns[name])
        columns = {name: column[[places[each] for each in ids.tolist()]] for name, column in columns.items()}
    return columns


def raised(events: Events, labels: Columns) -> Events:
    """With these labels wherever they are larger than their own, in the columns and in the raw values."""
    for name, column in labels.items():
        if (rises := (column > events.columns[name])[:, 0]).any():
            events = events.with_columns(events.columns | {name: np.fmax(column, events.columns[name])})
            events = events.with_value(name, pa.array(column[:, 0], mask=~rises).cast(pa.string()))
    return events


def with_late_labels(events: Events, data: Data, store: Store) -> Events:
    """Impressions, or their clicks, with all the labels that have come for them by now."""
    marks = store.seen_events([LATE_PREFIX + name for name in events["id"].tolist()]) if data.further_labels else {}
    for part in events_at(store, [mark.position for mark in marks.values()]):
        events = raised(events, largest(data, part.with_columns(outcome_columns(data, part)), events["id"]))
    return events


def as_repeats(impressions: Events, data: Data, store: Store) -> Events:
    """With the labels that they have by now, as both the present and the earlier ones."""
    events = with_late_labels(impressions, data, store)
    return events.with_columns(events.columns | {before(name): events.columns[name] for name in data.further_labels})


def risen(repeats: Events, sent: Events, data: Data) -> Events:
    """The late-label rows for those of the `as_repeats` that a write raises a label of."""
    events = raised(repeats, largest(data, sent, repeats["id"]))
    return events.take(np.any([_rises(events, name) for name in data.further_labels], axis=0)).with_facts(label=False)


def _rises(events: Events, name: str) -> Array:
    return np.asarray(events.columns[name][:, 0] > events.columns[before(name)][:, 0])


def late_labels(store: Store) -> set[str]:
    """The names of those that have ever come after their impression, and so may be incomplete on the newest ones."""
    return set(orjson.loads(store.record(_LATE_LABELS) or b"[]"))


def late_labels_record(store: Store, late: Events, data: Data) -> dict[str, bytes]:
    names = {name for name in data.further_labels if _rises(late, name).any()}
    return {_LATE_LABELS: orjson.dumps(sorted(names | late_labels(store)))} if names else {}
