"""An ONNX graph as a torch function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from coldrank.bundle.constants import stored_array
from coldrank.engines.torch.operators import OPERATORS, TAKE_NUMBERS
from coldrank.errors import DeviceError
from coldrank.features.values import Array

Batch = dict[str, Tensor]


def torch_type(kind: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, kind)).dtype


@dataclass(frozen=True, slots=True)
class _Step:
    function: Callable[..., Tensor]
    arguments: list[Any]  # constants, and the names of tensors that are computed
    output: str
    spent: set[str]  # tensors that no later step reads


class Graph:
    """Its weights lie on `device`. Without `half`, all that the graph has in fp16 is held and computed in fp32."""

    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path,
        device: torch.device,
        half: bool,
        tables: dict[str, Array] | None = None,
    ) -> None:
        """`tables` are as `Bundle.tables` gives them."""
        graph, self._device, self._half = model.graph, device, half
        if unknown := sorted({node.op_type for node in graph.node} - OPERATORS.keys()):
            raise DeviceError(f"--engine torch has no operator {', '.join(unknown)}; use the default engine")
        self.types = {value.name: self._type(value.type.tensor_type.elem_type) for value in graph.input}
        self.outputs = [value.name for value in graph.output]

        constants = {}
        for each in graph.initializer:
            array = tables[each.name] if tables and each.name in tables else stored_array(each, folder)
            constants[each.name] = self.place(array, self._type(each.data_type))
        last_read = {name: at for at, node in enumerate(graph.node) for name in node.input}
        self._steps: list[_Step] = []
        for at, node in enumerate(graph.node):
            function, arguments = self._bind(node, constants)
            if reads := {each for each in arguments if isinstance(each, str)}:
                spent = {name for name in reads if last_read[name] == at and name not in self.outputs}
                self._steps.append(_Step(function, arguments, node.output[0], spent))
            else:
                constants[node.output[0]] = function(*arguments)

    def _type(self, element: int) -> np.dtype[Any]:
        widened = element == onnx.TensorProto.FLOAT16 and not self._half
        return np.dtype(np.float32 if widened else helper.tensor_dtype_to_np_dtype(element))

    def place(self, array: Array, kind: np.dtype[Any]) -> Tensor:
        """A copy on the device. The array may be read-only."""
        return torch.tensor(array, device=self._device).to(torch_type(kind))

    def _bind(self, node: onnx.NodeProto, constants: Batch) -> tuple[Callable[..., Tensor], list[Any]]:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Cast":
            attributes = {"to": torch_type(self._type(attributes["to"]))}
        arguments: list[Any] = [constants.get(name, name or None) for name in node.input]
        for at, argument in enumerate(arguments[1:], 1):
            one_index = node.op_type == "Gather" and isinstance(argument, Tensor) and argument.ndim == 0
            if argument is not None and (one_index or node.op_type in TAKE_NUMBERS):
                if isinstance(argument, str):
                    raise DeviceError(
                        f"--engine torch needs constant arguments for {node.op_type}; use the default engine"
                    )
                arguments[at] = argument.tolist()
        return partial(OPERATORS[node.op_type], **attributes), arguments

    def __call__(self, inputs: Batch) -> Batch:
        """`inputs` may hold more than the graph reads."""
        values = dict(inputs)
        for step in self._steps:
            arguments = [values[each] if isinstance(each, str) else each for each in step.arguments]
            values[step.output] = step.function(*arguments)
            for name in step.spent:
                del values[name]
        return {name: values[name] for name in self.outputs}
