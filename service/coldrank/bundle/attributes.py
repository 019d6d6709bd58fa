"""What is kept of the items beside the model's inputs: their other columns, for `where`, and the text of their ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import RootModel

from coldrank.bundle.folder import Draft, Folder
from coldrank.bundle.sample import Sample
from coldrank.errors import StoreError
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns, key_of, missing_column, to_keys
from coldrank.spec import Column

_Kinds = RootModel[dict[str, Column]]
_TEXT = pa.large_string()


@dataclass(frozen=True)
class Attributes:
    """It never changes. Once it has been saved and loaded, its rows are those of the items' table."""

    kinds: dict[str, Column] = field(default_factory=dict)
    table: Table = field(default_factory=Table.empty)
    texts: pa.Array = field(default_factory=lambda: pa.array([], _TEXT))  # per row: its id, or "" for an integer
    changed: Layers = field(default_factory=Layers)  # the whole rows of the items that were written since
    added_texts: Layers = field(default_factory=Layers)  # "text": as `texts`, for the items that the table lacks
    lacks_writes: bool = False  # it is from format 1 or 2, whose learner kept no attributes of the items it was sent

    @classmethod
    def of_ids(cls, ids: Sequence[int | str], *, are_text: bool = False, exact_accents: bool = False) -> Self:
        """With no columns yet. `ids` are a sample's, which has an integer wherever the text of an id spells one.

        A column of ids has one type, so one id that is no integer shows that they are all text.
        """
        are_text = are_text or any(isinstance(each, str) and each != str(key_of(each)) for each in ids)
        texts = pa.array(map(str, ids) if are_text else [""] * len(ids), _TEXT)
        return cls(table=Table(KeyIndex(to_keys(ids, exact_accents)), {}), texts=texts)

    def with_columns(self, kinds: dict[str, Column], columns: Columns | None = None) -> Self:
        """With more columns, which are missing in every row unless `columns` has them."""

        def wider(table: Table, given: Columns) -> Table:
            blank = {name: missing_column(column, len(table)) for name, column in kinds.items() if name not in given}
            return Table(table.index, table.columns | given | blank)

        changed = Layers(tuple(wider(table, {}) for table in self.changed.tables))
        return replace(self, kinds=self.kinds | kinds, table=wider(self.table, columns or {}), changed=changed)

    def with_texts(self, texts: dict[int, str]) -> Self:
        """With these as the ids of the table's items that have these keys."""
        if not texts:
            return self
        places = KeyIndex(np.fromiter(texts, np.int64)).find(self.table.index.keys)
        given = pa.array(texts.values(), _TEXT).take(pa.array(places, mask=places < 0))
        return replace(self, texts=pc.coalesce(given, self.texts))

    def stored(self, keys: Array, rows: Array, names: Sequence[str]) -> Columns:
        """Some columns for these items. `rows` are theirs in the table, or -1."""
        return self.changed.over(keys, {name: self.table.read(name, rows) for name in names})

    def ids(self, keys: Array, rows: Array) -> list[int | str]:
        """The ids of these items as the tables hold them, or as they were written."""
        texts = self._texts(keys, rows).to_pylist()
        return [text or key for text, key in zip(texts, keys.tolist(), strict=True)]

    def _texts(self, keys: Array, rows: Array) -> pa.Array:
        if not (lacking := rows < 0).any():
            return self.texts.take(rows)
        added = self.added_texts.over(keys[lacking], {"text": np.full((lacking.sum(), 1), "", object)})["text"]
        return pc.replace_with_mask(
            self.texts.take(pa.array(rows, mask=lacking)), pa.array(lacking), pa.array(added[:, 0], _TEXT)
        )

    def save(self, draft: Draft, items: KeyIndex) -> None:
        """A row for each of the `items`, in their order and with every change."""
        rows = self.table.index.find(items.keys)
        draft.document("attributes/kinds", _Kinds(self.kinds))
        for position, name in enumerate(self.kinds):
            draft.array(f"attributes/{position}", self.stored(items.keys, rows, [name])[name])
        _, offsets, letters = self._texts(items.keys, rows).buffers()
        draft.array("attributes/ids.offsets", np.frombuffer(offsets, np.int64, len(items) + 1))
        draft.array("attributes/ids.text", np.frombuffer(letters, np.uint8))

    @classmethod
    def load(cls, folder: Folder, items: KeyIndex) -> "Attributes":
        """Formats 1 and 2 have no attributes, but their runs and bundles list the ids."""
        if "attributes/kinds.json" not in folder.files:
            if "sample.json" not in folder.files:
                return cls(lacks_writes=True)
            listed = cls.of_ids(folder.document("sample", Sample).item_ids, exact_accents=True)
            texts = listed._texts(items.keys, listed.table.index.find(items.keys))
            return cls(table=Table(items, {}), texts=texts, lacks_writes=True)
        kinds = folder.document("attributes/kinds", _Kinds).root
        columns = {name: folder.array(f"attributes/{position}") for position, name in enumerate(kinds)}
        offsets, letters = (pa.py_buffer(folder.array(f"attributes/ids.{part}")) for part in ("offsets", "text"))
        try:
            texts = pa.LargeStringArray.from_buffers(len(items), offsets, letters)
            texts.validate(full=True)
        except pa.ArrowInvalid as error:
            raise StoreError(f"{folder.path} is damaged: it does not have an id for each item") from error
        return cls(kinds, Table(items, columns), texts)
