"""A staged model as three ONNX graphs."""

import copy
import logging
import warnings
from pathlib import Path

import onnx
import torch
from onnx.external_data_helper import set_external_data
from torch import Tensor, nn

from coldrank.bundle.card import STAGES, Signature, Stage
from coldrank.engines.widen import gathered_only
from coldrank.errors import ExportError
from coldrank_export.staged import Batch, Staged

OPSET = 18
_LARGE_TABLE_BYTES = 1 << 20


class _Watched(dict[str, Tensor]):
    """A batch that notes which tensors are read."""

    def __init__(self, tensors: Batch) -> None:
        super().__init__(tensors)
        self.read: dict[str, None] = {}

    def __getitem__(self, name: str) -> Tensor:
        self.read[name] = None
        return super().__getitem__(name)


class _StageModule(nn.Module):
    def __init__(self, model: Staged, stage: Stage, inputs: list[str], calibration: list[float]) -> None:
        super().__init__()
        self.model, self.stage, self.inputs, self.calibration = model, stage, inputs, calibration

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        x = dict(zip(self.inputs, tensors, strict=True))
        if self.stage != "pair":
            return tuple(getattr(self.model, self.stage)(x).values())
        x |= {name: table.index_select(0, x["pair_rows"]) for name, table in x.items() if name.startswith("item_")}
        scale, shift = self.calibration
        return (torch.sigmoid(self.model.pair(x).float() * scale + shift),)


def in_precision(x: Batch, dtype: torch.dtype) -> Batch:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in x.items()}


def export_graphs(model: Staged, example: Batch, dtype: torch.dtype) -> dict[Stage, onnx.ModelProto]:
    """`example` is one encoded row."""
    calibration = model.calibration.tolist()
    model = copy.deepcopy(model).cpu().to(dtype).eval().requires_grad_(False)
    # Distinct sizes above 1, so that the exporter ties no axis to another and fixes none.
    x = {name: tensor.repeat(7, 1) for name, tensor in in_precision(example, dtype).items()}
    graphs = {}
    for stage in STAGES:
        if stage == "pair":
            x = {name: tensor[:1] if name.startswith("user_") else tensor for name, tensor in x.items()}
        watched = _Watched(x)
        result = getattr(model, stage)(watched)
        inputs = {name: x[name] for name in watched.read}
        if stage == "pair":
            inputs = {name: tensor[:5] if name.startswith("pair_") else tensor for name, tensor in inputs.items()}
            inputs["pair_rows"] = torch.arange(5, dtype=torch.int32)
            outputs = ["pair_scores"]
        else:
            x, outputs = x | result, list(result)
        graphs[stage] = _export(_StageModule(model, stage, list(inputs), calibration).eval(), inputs, outputs)
    return graphs


def _export(module: _StageModule, inputs: Batch, outputs: list[str]) -> onnx.ModelProto:
    axes = {prefix: torch.export.Dim(f"{prefix}s") for prefix in ("user", "item", "pair")}
    fixed = "user" if module.stage == "pair" else None
    shapes = [None if (prefix := name.split("_")[0]) == fixed else {0: axes[prefix]} for name in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of every optional package that is absent
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            ([tensor.clone() for tensor in inputs.values()],),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=(shapes,),
            opset_version=OPSET,
            verbose=False,
        )
    if program is None:
        raise ExportError(f"torch exported no graph for the {module.stage} stage")
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of the exporting machine
    return model


def save_graph(model: onnx.ModelProto, path: Path) -> Signature:
    """Large tables go to a file beside the graph, which has no 2 GB limit and which workers share by mapping it."""
    tables = gathered_only(model.graph)
    for tensor in model.graph.initializer:
        if tensor.name in tables and len(tensor.raw_data) >= _LARGE_TABLE_BYTES:
            set_external_data(tensor, f"{path.name}.{len(tables)}.data")
            tables.remove(tensor.name)
    onnx.save(model, path)
    for data in path.parent.glob(f"{path.name}.*.data"):
        data.chmod(path.stat().st_mode)
    graph = model.graph
    return Signature(inputs=tuple(each.name for each in graph.input), outputs=tuple(each.name for each in graph.output))
