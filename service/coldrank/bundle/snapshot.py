"""All that turns a request into a model's inputs. A run and its bundle store it in the same way."""

import time
from dataclasses import dataclass, field

import numpy as np
from pydantic import RootModel

from coldrank.bundle.folder import Draft, Folder
from coldrank.bundle.origin import Origin
from coldrank.features.counts import Counts
from coldrank.features.crosses import Entity
from coldrank.features.encoder import Encoder
from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns, missing_column
from coldrank.spec import Side, Spec


@dataclass(frozen=True)
class FeatureSnapshot:
    encoder: Encoder
    users: Table  # with each user's latest histories
    items: Table
    counts: dict[str, Counts]  # by counter, at the end of the training rows
    origin: Origin = field(default_factory=Origin)

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    def table(self, entity: Entity) -> Table:
        return self.users if entity == "user" else self.items

    def stored(self, entity: Entity, keys: Array, rows: Array, names: list[str] | None = None) -> Columns:
        """What the table knows of the encoder's inputs for these ids, which lie at `rows` (-1: nowhere)."""
        table, inputs = self.table(entity), self.encoder.inputs[entity]
        id_column = self.spec.data.user_id if entity == "user" else self.spec.data.item_id
        one = slice(row := int(rows[0]), row + 1) if len(rows) == 1 and rows[0] >= 0 else None
        columns = {}
        for name in inputs if names is None else names:
            if name in table.columns:
                columns[name] = table.columns[name][one] if one else table.read(name, rows)
            else:
                columns[name] = keys[:, None] if name == id_column else missing_column(inputs[name], len(rows))
        return columns

    def counted(self, side: Side, columns: Columns) -> Columns:
        """The clicks and views of a side's counters."""
        return {
            name: self.counts[name].read(tuples([columns[operand] for operand in operands]))
            for name, operands in self.encoder.counters[side].items()
        }

    def completed(self, columns: Columns) -> Columns:
        """Raw log rows with the histories and counters that the server would give them, unless they have their own."""
        histories = [name for name in self.spec.histories() if name in self.encoder.inputs["user"].keys() - columns]
        if histories and self.spec.data.user_id:
            keys = columns[self.spec.data.user_id][:, 0]
            columns = columns | self.stored("user", keys, self.users.index.find(keys), histories)
        return {name: c for side in self.encoder.counters for name, c in self.counted(side, columns).items()} | columns

    def save(self, draft: Draft) -> None:
        draft.document("spec", self.spec, indent=1)
        draft.document("origin", self.origin.dated(time.time()), indent=1)
        draft.document("encoder/statistics", self.encoder.statistics)
        vocabularies = self.encoder.vocabularies
        _save_index(draft, "encoder/user", vocabularies.user)
        _save_index(draft, "encoder/item", vocabularies.item)
        draft.array("encoder/pairs", vocabularies.pairs)
        for name, table in (("users", self.users), ("items", self.items)):
            _save_index(draft, f"{name}/index", table.index)
            save_columns(draft, name, table.columns)
        save_columns(draft, "counts", {name: counts.totals for name, counts in self.counts.items()})
        for position, counts in enumerate(self.counts.values()):
            _save_index(draft, f"counts/{position}", counts.index)

    @classmethod
    def load(cls, folder: Folder) -> "FeatureSnapshot":
        user, item = (_load_index(folder, f"encoder/{entity}") for entity in ("user", "item"))
        vocabularies = Vocabularies(user, item, np.array(folder.array("encoder/pairs")))
        encoder = Encoder(
            folder.document("spec", Spec), folder.document("encoder/statistics", Statistics), vocabularies
        )
        users, items = (Table(_load_index(folder, f"{n}/index"), load_columns(folder, n)) for n in ("users", "items"))
        counts = {
            name: Counts(_load_index(folder, f"counts/{position}"), totals)
            for position, (name, totals) in enumerate(load_columns(folder, "counts").items())
        }
        return cls(encoder, users, items, counts, folder.document("origin", Origin).dated(folder.written_at))


_Names = RootModel[list[str]]


def save_columns(draft: Draft, prefix: str, columns: Columns) -> None:
    """Files are numbered, since a column's name may be any text."""
    draft.document(f"{prefix}/names", _Names(list(columns)))
    for position, column in enumerate(columns.values()):
        draft.array(f"{prefix}/{position}", column)


def load_columns(folder: Folder, prefix: str) -> Columns:
    names = folder.document(f"{prefix}/names", _Names).root
    return {name: folder.array(f"{prefix}/{position}") for position, name in enumerate(names)}


def _save_index(draft: Draft, name: str, index: KeyIndex) -> None:
    draft.array(f"{name}.keys", index.keys)
    draft.array(f"{name}.slots", index.slots)


def _load_index(folder: Folder, name: str) -> KeyIndex:
    return KeyIndex(folder.array(f"{name}.keys"), folder.array(f"{name}.slots"))
