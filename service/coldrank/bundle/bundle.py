"""A bundle, opened."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError
from pydantic import RootModel

from coldrank.bundle.card import Card, Stage
from coldrank.bundle.changes import with_changes
from coldrank.bundle.delta import Base, Delta
from coldrank.bundle.folder import Folder, Format
from coldrank.bundle.plan import Plan
from coldrank.bundle.sample import Sample, SampleRows
from coldrank.bundle.shard import WHOLE, Shard
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import StoreError
from coldrank.features.encoder import Tensors
from coldrank.migrations.card import with_roles
from coldrank.tensors import Signature

BUNDLE = Format("bundle", 4, "coldrank export")
_PLAIN_ATTRIBUTES = ("FLOAT", "INT", "STRING", "TENSOR", "FLOATS", "INTS")
Rows = TypeVar("Rows", bound=SampleRows)


class Bundle:
    """A full version, or a delta together with the full version that it rests on."""

    def __init__(
        self, path: str | Path, *, verify: bool = True, shard: Shard = WHOLE, base: "Bundle | None" = None
    ) -> None:
        """A delta opens its base from the folder beside it, unless that is open already and given as `base`."""
        self.folder = Folder(Path(path), BUNDLE, verify=verify)
        self.version = self.folder.id
        self.card = self.folder.document("card", Card) if self.folder.version > 1 else self._migrated_card()
        self.snapshot: FeatureSnapshot
        self.delta: Delta | None = None
        self._base: Bundle | None = None
        self._tables: dict[Stage, Tensors] = {}
        if wanted := Base.of(self.folder):
            self._base = base or Bundle(wanted.beside(self.folder.path), verify=verify, shard=shard)
            if self._base.version != wanted.id:
                raise StoreError(f"{path} is a delta of model {wanted.id}, and version {wanted.number} is another one")
            self.delta, self.snapshot = Delta.load(self.folder), with_changes(self._base.snapshot, self.folder)
        else:
            self.snapshot = replace(FeatureSnapshot.load(self.folder), shard=shard)
        self.spec = self.snapshot.spec

    @property
    def base(self) -> "Bundle":
        """The one that has the graphs, the catalog and the sample: a delta's base, or else itself."""
        return self._base or self

    def _migrated_card(self) -> Card:
        stored = self.folder.document("card", RootModel[dict[str, Any]]).root
        try:
            return Card.model_validate(with_roles(stored, self._read_graph))
        except (KeyError, TypeError, ValueError) as error:
            raise StoreError(f"{self.folder.path} is damaged: card.json does not describe its graphs") from error

    def sample(self) -> Sample:
        return self._with_user_ids(self.base.folder.document("sample", Sample))

    def sample_rows(self) -> SampleRows:
        """The sample without the catalog's ids, which may be millions."""
        return self._with_user_ids(self.base.folder.document("sample", SampleRows))

    def _with_user_ids(self, sample: Rows) -> Rows:
        """Made-up users borrow the keys of known ones, so that their requests read embeddings, histories and counters.

        A key is an integer, and an integer is its own key, so the server finds the user by it.
        """
        name, keys = self.spec.data.user_id, self.snapshot.users.index.keys
        if not name or not len(keys):
            return sample
        users = [{name: int(keys[at * len(keys) // len(sample.users)])} | row for at, row in enumerate(sample.users)]
        return sample.model_copy(update={"users": users})

    def plan(self) -> Plan | None:
        folder = self.base.folder
        return folder.document("plan", Plan) if "plan.json" in folder.files else None

    def catalog(self) -> Tensors:
        """The pair stage's item tensors for the snapshot's `term_rows`, memory-mapped. A shard's copy has no others."""
        catalog = {name: self.base.folder.array(f"catalog/{name}") for name in self.card.stages["pair"].item_inputs()}
        rows = self.snapshot.term_rows
        if all(array.shape[:1] == (len(self.snapshot.items),) for array in catalog.values()):
            return {name: array[rows.start : rows.stop] for name, array in catalog.items()}
        if any(array.shape[:1] != (len(rows),) for array in catalog.values()):
            raise StoreError(f"{self.folder.path} is damaged: its catalog does not have a row for each item")
        return catalog

    def graph(self, stage: Stage) -> onnx.ModelProto:
        """A stage's graph. Its large tables stay on disk, in the one file beside it."""
        model, declared = self.base._read_graph(stage), self.card.stages[stage]
        if self.delta:
            self.delta.patch(model)
        with suppress(KeyError, ValueError):
            if Signature.of(model.graph, declared.sides()) == declared:
                return model
        raise StoreError(f"{self.folder.path / stage}.onnx does not have the tensors that card.json declares")

    def tables(self, stage: Stage) -> Tensors:
        """A delta's large tables, by name. They are in memory, and stand in for the files that the graph names."""
        if self.delta and stage not in self._tables:
            self._tables[stage] = self.delta.tables(self.base._read_graph(stage), self.base.folder.path)
        return self._tables.get(stage, {})

    def _read_graph(self, stage: Stage) -> onnx.ModelProto:
        path = self.folder.file(f"{stage}.onnx")
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            raise StoreError(f"{path} is not an ONNX graph") from error
        graph = model.graph
        # Nested graphs could hide a tensor whose data lies outside the bundle.
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        plain = all(onnx.AttributeProto.AttributeType.Name(each.type) in _PLAIN_ATTRIBUTES for each in attributes)
        if model.functions or graph.sparse_initializer or not plain:
            raise StoreError(f"{path} is not a flat graph, so coldrank did not export it")
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            for entry in tensor.external_data:
                if entry.key == "location":
                    self.folder.file(entry.value)
        return model
