"""All that turns a request into a model's inputs. A run and its bundle store it in the same way."""

import time
from dataclasses import dataclass, field

import numpy as np
from pydantic import RootModel

from coldrank.bundle.activity import Activity
from coldrank.bundle.attributes import Attributes
from coldrank.bundle.folder import Draft, Folder
from coldrank.bundle.origin import Origin
from coldrank.bundle.shard import WHOLE, Shard
from coldrank.features.counts import Counts
from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.related import Neighbours
from coldrank.features.state import Statistics, Vocabularies
from coldrank.features.store import FeatureStore
from coldrank.features.table import Table
from coldrank.features.values import Columns
from coldrank.migrations.spec import spec_of_version_2
from coldrank.spec import Spec


@dataclass(frozen=True)
class FeatureSnapshot(FeatureStore):
    """A feature store with a note of the events that it has seen. Only its merged tables are saved."""

    origin: Origin = field(default_factory=Origin)
    attributes: Attributes = field(default_factory=Attributes)
    activity: Activity | None = None  # of the training log
    shard: Shard = WHOLE  # the items that this process answers for. Its tables are whole all the same

    @property
    def term_rows(self) -> range:
        """The rows of `items` whose terms this process has."""
        return self.shard.term_rows(len(self.items))

    def save(self, draft: Draft) -> None:
        draft.document("spec", self.spec, indent=1)
        draft.document("origin", self.origin.dated(time.time()).model_copy(update={"newest": self.newest}), indent=1)
        draft.document("encoder/statistics", self.encoder.statistics)
        vocabularies = self.encoder.vocabularies
        _save_index(draft, "encoder/user", vocabularies.user)
        _save_index(draft, "encoder/item", vocabularies.item)
        draft.array("encoder/pairs", vocabularies.pairs)
        save_table(draft, "users", self.users)
        save_table(draft, "items", self.items)
        self.attributes.save(draft, self.items.index)
        save_columns(draft, "counts", {name: counts.totals for name, counts in self.counts.items()})
        for position, counts in enumerate(self.counts.values()):
            _save_index(draft, f"counts/{position}", counts.index)
        save_columns(draft, "neighbours", {name: each.others for name, each in self.neighbours.items()})
        for position, neighbours in enumerate(self.neighbours.values()):
            _save_index(draft, f"neighbours/{position}", neighbours.index)
            draft.array(f"neighbours/{position}.similarities", neighbours.similarities)
        if self.activity:
            self.activity.save(draft)
        for entity, layers in self.deletions.items():
            if deletions := layers.whole():
                save_table(draft, f"deleted_{entity}s", deletions)

    @classmethod
    def load(cls, folder: Folder) -> "FeatureSnapshot":
        user, item = (_load_index(folder, f"encoder/{entity}") for entity in ("user", "item"))
        vocabularies = Vocabularies(user, item, np.array(folder.array("encoder/pairs")))
        spec = folder.document("spec", Spec)
        spec = spec_of_version_2(spec) if folder.version <= 2 else spec
        encoder = Encoder(spec, folder.document("encoder/statistics", Statistics), vocabularies)
        users, items = load_table(folder, "users"), load_table(folder, "items")
        counts = {
            name: Counts(_load_index(folder, f"counts/{position}"), totals)
            for position, (name, totals) in enumerate(load_columns(folder, "counts").items())
        }
        origin = folder.document("origin", Origin).dated(folder.written_at)
        newest = origin.last_time if origin.newest is None else origin.newest
        snapshot = cls(
            encoder,
            users,
            items,
            counts,
            origin,
            Attributes.load(folder, items.index),
            Activity.load(folder),
            neighbours=_load_neighbours(folder),
            newest=newest,
        )
        for entity in ENTITIES:
            if f"deleted_{entity}s/names.json" in folder.files:
                snapshot = snapshot.with_deletions(entity, load_table(folder, f"deleted_{entity}s"))
        return snapshot


_Names = RootModel[list[str]]


def save_columns(draft: Draft, prefix: str, columns: Columns) -> None:
    """Files are numbered, since a column's name may be any text."""
    draft.document(f"{prefix}/names", _Names(list(columns)))
    for position, column in enumerate(columns.values()):
        draft.array(f"{prefix}/{position}", column)


def load_columns(folder: Folder, prefix: str) -> Columns:
    names = folder.document(f"{prefix}/names", _Names).root
    return {name: folder.array(f"{prefix}/{position}") for position, name in enumerate(names)}


def _load_neighbours(folder: Folder) -> dict[str, Neighbours]:
    others = load_columns(folder, "neighbours") if "neighbours/names.json" in folder.files else {}
    return {
        name: Neighbours(_load_index(folder, f"neighbours/{at}"), table, folder.array(f"neighbours/{at}.similarities"))
        for at, (name, table) in enumerate(others.items())
    }


def save_table(draft: Draft, name: str, table: Table) -> None:
    _save_index(draft, f"{name}/index", table.index)
    save_columns(draft, name, table.columns)


def load_table(folder: Folder, name: str) -> Table:
    return Table(_load_index(folder, f"{name}/index"), load_columns(folder, name))


def _save_index(draft: Draft, name: str, index: KeyIndex) -> None:
    draft.array(f"{name}.keys", index.keys)
    draft.array(f"{name}.slots", index.slots)


def _load_index(folder: Folder, name: str) -> KeyIndex:
    return KeyIndex(folder.array(f"{name}.keys"), folder.array(f"{name}.slots"))
