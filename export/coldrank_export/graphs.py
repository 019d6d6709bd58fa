"""A staged model as three ONNX graphs."""

import copy
import logging
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx.external_data_helper import set_external_data
from torch import Tensor, nn

from coldrank.bundle.card import STAGES, Stage
from coldrank.engines.widen import gathered_only
from coldrank.errors import ExportError
from coldrank.features.encoder import Encoder
from coldrank.spec import Side
from coldrank.tensors import ROWS, SCORES
from coldrank_export.staged import Batch, Staged, to_torch

OPSET = 18
_LARGE_TABLE_BYTES = 1 << 20
Sides = dict[str, Side]  # by tensor


class _Watched(dict[str, Tensor]):
    """A batch that notes which of its tensors are read."""

    def __init__(self, tensors: Batch, read: set[str]) -> None:
        super().__init__(tensors)
        self._read = read

    def __getitem__(self, name: str) -> Tensor:
        self._read.add(name)
        return super().__getitem__(name)

    def __or__(self, more: Any) -> Any:
        return _Watched({**self, **more}, self._read)


class _Stages(nn.Module):
    """The three stages side by side, unconnected. One export and a split take a third of the time of three exports."""

    def __init__(self, model: Staged, inputs: dict[Stage, Batch], sides: Sides) -> None:
        super().__init__()
        self.model, self.sides = model, sides
        self.names = [(stage, name) for stage, tensors in inputs.items() for name in tensors]

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        given = list(zip(self.names, tensors, strict=True))
        user, item, x = ({name: tensor for (of, name), tensor in given if of == stage} for stage in STAGES)
        x |= {name: table.index_select(0, x[ROWS]) for name, table in x.items() if self.sides[name] == "item"}
        scores = self.model.predictions(self.model.calibrated(self.model.pair(x)))
        return (*self.model.user(user).values(), *self.model.item(item).values(), scores)


def in_precision(x: Batch, dtype: torch.dtype) -> Batch:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in x.items()}


def _signatures(
    model: Staged, encoder: Encoder, dtype: torch.dtype
) -> tuple[dict[Stage, Batch], dict[Stage, list[str]], Sides]:
    """Example inputs and output names by stage. Sizes are above 1, so that the exporter fixes none of them."""
    x = in_precision(to_torch(encoder.encode(encoder.blank(7), 7)), dtype)
    sides: Sides = {name: side for side, names in encoder.encode_sides(encoder.blank(), 1).items() for name in names}
    inputs: dict[Stage, Batch] = {}
    outputs: dict[Stage, list[str]] = {"pair": [SCORES]}
    for stage in STAGES:
        read: set[str] = set()
        result = getattr(model, stage)(_Watched(x, read))
        inputs[stage] = {name: tensor for name, tensor in x.items() if name in read}
        if stage != "pair":
            x, outputs[stage] = x | result, list(result)
            sides |= dict.fromkeys(result, stage)
    sizes = {"user": 1, "item": 7, "pair": 5}
    inputs["pair"] = {name: tensor[: sizes[sides[name]]] for name, tensor in inputs["pair"].items()}
    inputs["pair"][ROWS] = torch.arange(5, dtype=torch.int32)
    return inputs, outputs, sides | {ROWS: "pair", SCORES: "pair"}


def constant_name(name: str) -> str:
    """What the graphs call a parameter or a buffer of the model."""
    return f"model.{name}"


def export_graphs(
    model: Staged, encoder: Encoder, dtype: torch.dtype, patchable: Collection[str] = ()
) -> tuple[dict[Stage, onnx.ModelProto], Sides]:
    """The `patchable` parameters and buffers stay constants of their own, so that a delta can replace them."""
    calibration = model.calibration.cpu()
    model = copy.deepcopy(model).cpu().to(dtype).eval().requires_grad_(False)
    model.calibration = calibration.clone()  # it stays fp32
    inputs, outputs, sides = _signatures(model, encoder, dtype)
    module = _Stages(model, inputs, sides).eval()
    axes = {("user", "user"): "users", ("item", "item"): "items", ("pair", "item"): "rows", ("pair", "pair"): "pairs"}
    shapes = {key: {0: torch.export.Dim(axis)} for key, axis in axes.items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of every optional package that is absent
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # and this of every constant that is kept
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            ([inputs[stage][name].clone() for stage, name in module.names],),
            input_names=[f"{stage}:{name}" for stage, name in module.names],
            output_names=[f"{stage}:{name}" for stage in STAGES for name in outputs[stage]],
            dynamic_shapes=([shapes.get((stage, sides[name])) for stage, name in module.names],),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        if program is None:
            raise ExportError("torch exported no graph")
        _optimize(program, list(map(constant_name, patchable)))
    return {stage: _extract(program.model, stage, list(inputs[stage]), outputs[stage]) for stage in STAGES}, sides


def _optimize(program: torch.onnx.ONNXProgram, kept: list[str]) -> None:
    """The optimizer folds, merges and drops constants by their values, but none that is also an input."""
    graph = program.model.graph
    values = [graph.initializers[name] for name in kept if name in graph.initializers]
    graph.inputs.extend(values)
    program.optimize()
    for value in values:
        program.model.graph.inputs.remove(value)


def _extract(whole: ir.Model, stage: Stage, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    graph = ir.convenience.extract(whole.graph, *([f"{stage}:{name}" for name in names] for names in (inputs, outputs)))
    graph.name = stage
    for value, name in zip((*graph.inputs, *graph.outputs), inputs + outputs, strict=True):
        value.name = name
    model = ir.to_proto(ir.Model(graph, ir_version=whole.ir_version, producer_name="coldrank"))
    proto = model.graph
    for part in (proto, *proto.node, *proto.input, *proto.output, *proto.value_info, *proto.initializer):
        part.ClearField("metadata_props")  # stack traces, with the paths of the exporting machine
    return model


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """Large tables go to a file beside the graph, which has no 2 GB limit and which workers share by mapping it."""
    tables = gathered_only(model.graph)
    for tensor in model.graph.initializer:
        if tensor.name in tables and len(tensor.raw_data) >= _LARGE_TABLE_BYTES:
            set_external_data(tensor, f"{path.name}.{len(tables)}.data")
            tables.remove(tensor.name)
    onnx.save(model, path)
    for data in path.parent.glob(f"{path.name}.*.data"):
        data.chmod(path.stat().st_mode)
