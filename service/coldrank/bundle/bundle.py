"""A bundle, opened."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from coldrank.bundle.card import Card, Stage
from coldrank.bundle.folder import Folder, Format
from coldrank.bundle.plan import Plan
from coldrank.bundle.sample import Sample, SampleRows
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import StoreError
from coldrank.features.encoder import Tensors

BUNDLE = Format("bundle", 1, "coldrank export")
_PLAIN_ATTRIBUTES = ("FLOAT", "INT", "STRING", "TENSOR", "FLOATS", "INTS")


class Bundle:
    def __init__(self, path: str | Path, *, verify: bool = True) -> None:
        self.folder = Folder(Path(path), BUNDLE, verify=verify)
        self.version = self.folder.id
        self.card = self.folder.document("card", Card)
        self.snapshot = FeatureSnapshot.load(self.folder)
        self.spec = self.snapshot.spec

    def sample(self) -> Sample:
        return self.folder.document("sample", Sample)

    def sample_rows(self) -> SampleRows:
        """The sample without the catalog's ids, which may be millions."""
        return self.folder.document("sample", SampleRows)

    def plan(self) -> Plan | None:
        return self.folder.document("plan", Plan) if "plan.json" in self.folder.files else None

    def catalog(self) -> Tensors:
        """The pair stage's `item_` tensors for every item, memory-mapped."""
        names = [name for name in self.card.stages["pair"].inputs if name.startswith("item_")]
        catalog = {name: self.folder.array(f"catalog/{name}") for name in names}
        if any(array.shape[:1] != (len(self.snapshot.items),) for array in catalog.values()):
            raise StoreError(f"{self.folder.path} is damaged: its catalog does not have a row for each item")
        return catalog

    def graph(self, stage: Stage) -> onnx.ModelProto:
        """A stage's graph. Its large tables stay on disk, in the one file beside it."""
        path = self.folder.file(f"{stage}.onnx")
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            raise StoreError(f"{path} is not an ONNX graph") from error
        graph, signature = model.graph, self.card.stages[stage]
        names = tuple(tuple(value.name for value in values) for values in (graph.input, graph.output))
        if names != (signature.inputs, signature.outputs):
            raise StoreError(f"{path} does not have the tensors that card.json declares")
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
