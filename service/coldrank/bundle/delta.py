"""A delta: a version that stores only how it differs from one full version, its *base*.

It has the constants of the base's graphs that have changed, and the changes to the feature snapshot. The item stage's
shared weights are the base's, so the base's catalog holds for every item but those that the delta lists.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from coldrank.bundle.constants import stored_array
from coldrank.bundle.folder import Draft, Folder, name_of
from coldrank.bundle.snapshot import load_columns, load_table, save_columns, save_table
from coldrank.errors import StoreError
from coldrank.features.table import Table
from coldrank.features.values import Array
from coldrank.spec import Strict


class Base(Strict):
    """A full version."""

    id: str
    number: int

    @classmethod
    def of(cls, folder: Folder) -> Self | None:
        """The one that a version rests on, if it is a delta."""
        return folder.document("delta", cls) if "delta.json" in folder.files else None

    def beside(self, delta: Path) -> Path:
        if not (path := delta.parent / name_of(self.number)).exists():
            raise StoreError(f"{delta} is a delta of version {self.number}, and needs the folder {path.name} beside it")
        return path


class Patch(NamedTuple):
    """A constant's new value or, with `rows`, that of some rows. Every row past its old end is among those."""

    values: Array
    rows: Array | None = None  # ascending

    def onto(self, old: Array) -> Array:
        if self.rows is None:
            return self.values.astype(old.dtype).reshape((-1, *old.shape[1:]) if old.ndim else ())
        if not len(self.rows):
            return old
        new = np.empty((max(len(old), self.rows[-1] + 1), *old.shape[1:]), old.dtype)
        new[: len(old)] = old
        new[self.rows] = self.values
        return new


@dataclass(frozen=True)
class Delta:
    patches: Mapping[str, Patch]  # by the name of a constant
    learned_items: Table  # the items whose own embeddings differ from the base's, with those
    written_items: Array  # the keys of those whose row or own counters do

    def save(self, draft: Draft, base: Base) -> None:
        draft.document("delta", base)
        save_columns(draft, "patches/values", {name: patch.values for name, patch in self.patches.items()})
        save_columns(draft, "patches/rows", {n: p.rows for n, p in self.patches.items() if p.rows is not None})
        save_table(draft, "learned_items", self.learned_items)
        draft.array("written_items", self.written_items)

    @classmethod
    def load(cls, folder: Folder) -> Self:
        values, rows = (load_columns(folder, f"patches/{part}") for part in ("values", "rows"))
        patches = {name: Patch(array, rows.get(name)) for name, array in values.items()}
        return cls(patches, load_table(folder, "learned_items"), folder.array("written_items"))

    @property
    def outdated_items(self) -> tuple[Array, ...]:
        """The keys of the items for which the base's catalog no longer holds."""
        return self.learned_items.index.keys, self.written_items

    def learned_since(self, other: "Delta | None") -> Array:
        """The keys of the items whose embeddings differ in another delta of this base, or in the base itself."""
        mine = self.learned_items
        if other is None or not (theirs := other.learned_items):
            return mine.index.keys
        differs = (rows := theirs.index.find(mine.index.keys)) < 0
        for name, values in mine.columns.items():
            differs |= (values != theirs.columns[name][rows]).any(axis=1)
        return np.concatenate([mine.index.keys[differs], theirs.index.keys[mine.index.find(theirs.index.keys) < 0]])

    def patch(self, model: onnx.ModelProto) -> None:
        """Change the constants that lie in a graph of the base. Those in files of their own are left to `tables`."""
        del model.graph.value_info[:]  # it has the tables' old lengths
        for tensor in model.graph.initializer:
            if tensor.name in self.patches and not uses_external_data(tensor):
                array = self._patched(tensor.name, numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    def tables(self, model: onnx.ModelProto, base: Path) -> dict[str, Array]:
        """What stands in for the files of a graph of the base."""
        stored = [tensor for tensor in model.graph.initializer if uses_external_data(tensor)]
        return {tensor.name: self._patched(tensor.name, stored_array(tensor, base)) for tensor in stored}

    def _patched(self, name: str, old: Array) -> Array:
        try:
            return self.patches[name].onto(old) if name in self.patches else old
        except (ValueError, IndexError, MemoryError) as error:
            raise StoreError(f"a delta is damaged: its {name} does not fit that of its base") from error
