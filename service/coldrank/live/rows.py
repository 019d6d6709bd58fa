"""A live user or item as it is stored: raw JSON values, which any later model can read in its own way."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import orjson

from coldrank.features.crosses import Entity
from coldrank.live.store import Store


class Row(TypedDict):
    values: dict[str, Any]  # a null is a value too: it makes the column missing
    hides: NotRequired[bool]  # the id was once deleted, so no bundle's row shows through
    deleted_at: NotRequired[int]  # the position of that
    gone: NotRequired[bool]  # and has not been written since
    sources: NotRequired[dict[str, str]]  # per history that feedback made: the item column whose values it holds
    ties: NotRequired[dict[str, tuple[int, list[int]]]]  # per history: the last click's time, and the list before it


def deleted_row(position: int) -> bytes:
    return orjson.dumps(Row(values={}, hides=True, gone=True, deleted_at=position))


def migrated_at(store: Store) -> int:
    """The head when the state left format 1, or 0. It stands in for the position of a deletion from before that."""
    return int(store.record("migrated") or 0)


def deleted_at(row: Row, migrated_at: int) -> int:
    """The position of a row's last deletion, or 0."""
    return row.get("deleted_at", migrated_at * ("gone" in row))


def stored_rows(store: Store, entity: Entity, keys: Sequence[int]) -> dict[int, Row]:
    """A row for each key, ready to be changed and written again."""
    found = store.rows(entity, keys)
    rows: dict[int, Row] = {key: orjson.loads(found[key]) if key in found else Row(values={}) for key in keys}
    for row in rows.values():
        if row.pop("gone", None) and "deleted_at" not in row:
            row["deleted_at"] = migrated_at(store)
    return rows
