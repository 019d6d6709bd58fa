"""What a feature snapshot has gained since it was loaded or merged, stored apart from its large tables."""

from dataclasses import replace

import numpy as np
from pydantic import RootModel

from coldrank.bundle.attributes import Attributes
from coldrank.bundle.folder import Draft, Folder
from coldrank.bundle.origin import Origin
from coldrank.bundle.snapshot import FeatureSnapshot, load_table, save_table
from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.extended import added_keys, extended
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.state import Vocabularies
from coldrank.features.table import Table
from coldrank.spec import Column

_Kinds = RootModel[dict[str, Column]]
_Texts = RootModel[dict[int, str]]


def save_changes(draft: Draft, snapshot: FeatureSnapshot, base: FeatureSnapshot) -> None:
    """`snapshot` has the tables of `base` under its changes, and extends its vocabularies."""
    draft.document("origin", snapshot.origin.model_copy(update={"newest": snapshot.newest}), indent=1)
    vocabularies = snapshot.encoder.vocabularies
    draft.array("added/pairs", vocabularies.pairs[len(base.encoder.vocabularies.pairs) :])
    for entity in ENTITIES:
        draft.array(f"added/{entity}", added_keys(getattr(vocabularies, entity)))
        rows = snapshot.changed_rows[entity].whole()
        _save(draft, f"{entity}s", rows)
        _save(draft, f"deleted_{entity}s", _among(snapshot.deletions[entity], rows.index))
    for at, name in enumerate(snapshot.counts):
        _save(draft, f"counts/{at}", snapshot.changed_counts.get(name, Layers()).whole())
    attributes, texts = snapshot.attributes, snapshot.attributes.added_texts.whole()
    draft.document("attribute_kinds", _Kinds(attributes.kinds))
    _save(draft, "attributes", attributes.changed.whole())
    ids = zip(texts.index.keys.tolist(), texts.columns["text"][:, 0], strict=True) if texts else ()
    draft.document("item_ids", _Texts({key: text for key, text in ids if text}))


def with_changes(base: FeatureSnapshot, folder: Folder) -> FeatureSnapshot:
    """The snapshot that `save_changes` was given."""
    old, origin = base.encoder.vocabularies, folder.document("origin", Origin)
    user, item = (extended(getattr(old, entity), folder.array(f"added/{entity}")) for entity in ENTITIES)
    vocabularies = Vocabularies(user, item, np.concatenate([old.pairs, folder.array("added/pairs")]))
    counts = {name: table for at, name in enumerate(base.counts) if (table := _load(folder, f"counts/{at}"))}
    snapshot = replace(
        base,
        encoder=Encoder(base.spec, base.encoder.statistics, vocabularies),
        origin=origin,
        newest=origin.newest,
        attributes=_attributes(base.attributes, folder),
        changed_counts={name: Layers((table,)) for name, table in counts.items()},
    )
    for entity in ENTITIES:
        snapshot = snapshot.with_rows(entity, _load(folder, f"{entity}s"))
        snapshot = snapshot.with_deletions(entity, _load(folder, f"deleted_{entity}s"))
    return snapshot


def _attributes(base: Attributes, folder: Folder) -> Attributes:
    kinds, texts = folder.document("attribute_kinds", _Kinds).root, folder.document("item_ids", _Texts).root
    added = Table(KeyIndex(np.fromiter(texts, np.int64)), {"text": np.array(list(texts.values()), object)[:, None]})
    wider = base.with_columns({name: kind for name, kind in kinds.items() if name not in base.kinds})
    return replace(wider, changed=Layers().plus(_load(folder, "attributes")), added_texts=Layers().plus(added))


def _among(layers: Layers, index: KeyIndex) -> Table:
    keys = index.keys[layers.holds(index.keys)]
    if not len(keys):
        return Table.empty()
    blank = {name: np.zeros((len(keys), 1), column.dtype) for name, column in layers.tables[0].columns.items()}
    return Table(KeyIndex(keys), layers.over(keys, blank))


def _save(draft: Draft, name: str, table: Table) -> None:
    if table:
        save_table(draft, name, table)


def _load(folder: Folder, name: str) -> Table:
    return load_table(folder, name) if f"{name}/names.json" in folder.files else Table.empty()
