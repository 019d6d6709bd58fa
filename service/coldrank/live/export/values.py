"""The raw values of stored events, with those that the users and items which were written to the server gave them."""

from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from coldrank.events.batch import Events
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.store import id_column_of
from coldrank.features.values import Array, BadValue, is_missing, to_column, with_width
from coldrank.kinds import kind_of
from coldrank.live.rows import Row
from coldrank.live.store import Rows
from coldrank.spec import Column, Spec

Texts = dict[str, pa.Array]  # by column


def raw_values(events: Events, spec: Spec, written: Rows) -> Texts:
    """What a bundle's own tables added to an event is left out, since training joins the same tables."""
    values = {name: column.combine_chunks() for name, column in events.values.items()}
    for more in (_from_keys(events, spec, values), *(_written(events, spec, entity, written) for entity in ENTITIES)):
        for name, texts in more.items():
            values[name] = pc.coalesce(values.get(name, texts), texts)
    return values


def _from_keys(events: Events, spec: Spec, values: Texts) -> Texts:
    """Keys stand in for the ids and the context where events have no raw values, as in state format 1."""
    sent, found = {*spec.columns("context"), spec.data.user_id, spec.data.item_id}, Texts()
    for name, column in spec.columns().items():
        if name in sent and (stored := _stored(events, name, column)) is not None:
            texts = values.get(name, pa.nulls(len(events), pa.string()))
            if (gaps := np.asarray(texts.is_null()) & ~is_missing(stored)).any():
                found[name] = pc.replace_with_mask(texts, pa.array(gaps), _spelt(stored[gaps], column))
    return found


def _written(events: Events, spec: Spec, entity: Entity, written: Rows) -> Texts:
    id_column, bodies = id_column_of(spec, entity) or "", written.get(entity, {})
    if not bodies or id_column not in events.columns:
        return {}
    keys, owners = np.unique(events.columns[id_column][:, 0], return_inverse=True)
    rows: list[Row] = [orjson.loads(bodies[key]) if key in bodies else Row(values={}) for key in keys.tolist()]
    columns, was_deleted = spec.columns(entity), np.array(["hides" in row for row in rows])
    names = dict.fromkeys([*(name for row in rows for name in row["values"]), *(columns if was_deleted.any() else ())])
    # A history of any version is as it is now, so it would tell an event what its user went on to click.
    left_out, found = (
        {id_column, *spec.histories(), *(name for row in rows for name in row.get("sources", ()))},
        Texts(),
    )
    for name in (name for name in names if name not in left_out):
        present = pa.array([_text(row["values"].get(name)) for row in rows], pa.string())
        if name in spec.vectors(entity):  # training gives it to the id's other events, as the server does
            found[name] = present.take(pa.array(owners, mask=~_is_first_or_last(owners)))
            continue
        found[name] = present.take(owners)
        if name in columns and (stored := _stored(events, name, columns[name])) is not None:
            is_written = was_deleted | np.array([name in row["values"] for row in rows])
            changed = is_written[owners] & ~_are_same(stored, present, owners, columns[name])
            found[name] = pc.replace_with_mask(found[name], pa.array(changed), _spelt(stored[changed], columns[name]))
    return found


def _is_first_or_last(owners: Array) -> Array:
    firsts, lasts = (np.unique(each, return_index=True)[1] for each in (owners, owners[::-1]))
    return np.isin(np.arange(len(owners)), np.r_[firsts, len(owners) - 1 - lasts])


def _stored(events: Events, name: str, column: Column) -> Array | None:
    """The keys or numbers that the events had on arrival, if they can be spelt again as this column's values."""
    definition, stamps = column.model_dump_json().encode(), events.table.schema.metadata or {}
    fits = kind_of(column).raw_form != "text" and stamps.get(name.encode(), definition) == definition
    return events.columns.get(name) if fits else None


def _are_same(stored: Array, present: pa.Array, owners: Array, column: Column) -> Array:
    """bool [n]: the events whose user or item still has the value that it had when they arrived."""
    with suppress(BadValue):
        now = to_column(present, column)[owners]
        then, now = (with_width(each, max(stored.shape[1], now.shape[1])) for each in (stored, now))
        return np.asarray(((then == now) | ((then != then) & (now != now))).all(axis=1))
    return np.zeros(len(stored), bool)


def _spelt(stored: Array, column: Column) -> pa.Array:
    """A category's text is not stored. Its key takes its place, and reads the same, since an integer is its own key."""
    kind = kind_of(column)
    return pa.array([_text(kind.to_json(cell, int)) for cell in stored.tolist()], pa.string())


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else orjson.dumps(value).decode()
