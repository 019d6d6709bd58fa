"""The items' attributes, following the writes to the live state."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import orjson

from coldrank.bundle.attributes import Attributes
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import RequestError
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import BadValue, choose
from coldrank.filters import attribute_column
from coldrank.live.rows import Row
from coldrank.live.store import Store
from coldrank.spec import Column


def without_attributes(snapshot: FeatureSnapshot, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rest of each item of a write, once its attributes have been checked."""
    kinds = snapshot.attributes.kinds
    for name in kinds.keys() & set().union(*items):
        try:
            attribute_column([item.get(name) for item in items], kinds[name], snapshot.spec)
        except BadValue as error:
            raise RequestError(f"items[{error.position}].{name}", str(error)) from error
    return [{name: value for name, value in item.items() if name not in kinds} for item in items] if kinds else items


def written_attributes(snapshot: FeatureSnapshot, bodies: Mapping[int, bytes]) -> Attributes:
    """The snapshot's attributes, with these stored items in place of its own."""
    if not bodies:
        return snapshot.attributes
    rows: list[Row] = list(map(orjson.loads, bodies.values()))
    keys, values = np.fromiter(bodies, np.int64, len(bodies)), [row["values"] for row in rows]
    attributes, names = _with_new_columns(snapshot, values), set().union(*values)
    found = attributes.table.index.find(keys)
    under = np.where(["hides" in row for row in rows], -1, found)
    columns = {name: attributes.table.read(name, under) for name in attributes.kinds}
    for name in columns.keys() & names:
        raw, kind = [each.get(name) for each in values], attributes.kinds[name]
        try:
            written = attribute_column(raw, kind, snapshot.spec)
        except BadValue:  # a value that suited the model of its day, and does not suit this one, is missing
            written = attribute_column([_if_it_fits(value, kind, snapshot) for value in raw], kind, snapshot.spec)
        columns[name] = choose(np.array([name in each for each in values]), written, columns[name])
    added, item_id = np.flatnonzero(found < 0), snapshot.spec.data.item_id or ""
    texts = np.array([_id_text(values[at].get(item_id), int(keys[at])) for at in added], object)
    return replace(
        attributes,
        changed=attributes.changed.plus(Table(KeyIndex(keys), columns)) if columns else attributes.changed,
        added_texts=attributes.added_texts.plus(Table(KeyIndex(keys[added]), {"text": texts[:, None]})),
    )


def with_earlier_writes(snapshot: FeatureSnapshot, store: Store) -> FeatureSnapshot:
    """What a version of format 1 or 2 did not keep of the items that it was sent, the store still has."""
    if not snapshot.attributes.lacks_writes:
        return snapshot
    items = store.changed(0)[1].get("item", {}) if snapshot.origin.position_in(store.id) else {}
    item_id = snapshot.spec.data.item_id or ""
    texts = {key: _id_text(orjson.loads(body)["values"].get(item_id), key) for key, body in items.items()}
    hashed = {key: text for key, text in texts.items() if text and text != str(key)}
    attributes = written_attributes(snapshot, items).with_texts(hashed)
    return replace(snapshot, attributes=replace(attributes, lacks_writes=False))


def _id_text(value: Any, key: int) -> str:
    return "" if value is None or value == key else str(value).strip()


def _if_it_fits(value: Any, kind: Column, snapshot: FeatureSnapshot) -> Any:
    try:
        attribute_column([value], kind, snapshot.spec)
    except BadValue:
        return None
    return value


def _with_new_columns(snapshot: FeatureSnapshot, items: list[dict[str, Any]]) -> Attributes:
    """A column of `data.ignore` that the items' table lacked becomes an attribute once an item has a value in it."""
    attributes, spec, kinds = snapshot.attributes, snapshot.spec, {}
    for name in spec.data.ignore:
        if name not in attributes.kinds and name not in spec.columns("item"):
            value = next((item[name] for item in items if item.get(name) is not None), None)
            if (kind := _kind_of(value)) and _if_it_fits(value, Column(kind=kind), snapshot) is not None:
                kinds[name] = Column(kind=kind)
    return attributes.with_columns(kinds) if kinds else attributes


def _kind_of(value: Any) -> str | None:
    if isinstance(value, str) and "-" in value:
        with suppress(ValueError):
            datetime.fromisoformat(value)
            return "time"
    return {bool: "category", str: "category", int: "number", float: "number", list: "list"}.get(type(value))
