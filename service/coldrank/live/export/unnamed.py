"""Exporting a state that does not name its columns, since only an earlier release has served it."""

import numpy as np

from coldrank.errors import StoreError
from coldrank.events.batch import Events
from coldrank.live.erasure import is_pending
from coldrank.live.event_log import events_between, label_of
from coldrank.live.export.rows import deleted_users
from coldrank.live.rows import migrated_at
from coldrank.live.store import Store
from coldrank.spec import Column, Data, Spec
from coldrank.spec.features import Features


def spec_from_events(store: Store, head: int) -> Spec:
    """Nothing tells the ids from the other columns, so all are context, and the export has each one that was stored.

    The time gets a name of its own, as does the label of state format 1. The export's note tells `train` those names.
    """
    if deleted_users(store.changed(0)[1], migrated_at(store)) and (is_pending(store) or _has_format_1(store)):
        raise StoreError(
            "--state was written by an earlier release, and the events of its deleted users cannot be told from the "
            "others yet. Start `coldrank serve` on it once, and export again"
        )
    columns: dict[str, Column] = {}
    for events in events_between(store, 0, head):
        columns |= _columns_of(events)
    label = label_of(store, default=_free_name("label", columns))
    data = Data(train="events", label=(label,) if label else (), time=_free_name("time", columns))
    return Spec.model_construct(data=data, features=Features(context=dict(columns)))


def _has_format_1(store: Store) -> bool:
    oldest = next(store.batches(0), None)
    return oldest is not None and oldest.start < migrated_at(store)


def _columns_of(events: Events) -> dict[str, Column]:
    """State format 1 did not store their definitions, so there the shape of each tells its kind."""
    if definitions := events.table.schema.metadata:
        return {name.decode(): Column.model_validate_json(text) for name, text in definitions.items()}
    return {
        name: Column(kind="number" if cells.dtype != np.int64 else "category" if cells.shape[1] == 1 else "list")
        for name, cells in events.columns.items()
    }


def _free_name(name: str, columns: dict[str, Column]) -> str:
    return _free_name(f"event_{name}", columns) if name in columns else name
