"""An fp16 graph, rewritten to compute in fp32.

Left to itself on a CPU, ONNX Runtime also computes in fp32, but it casts every weight again on each call, which costs
it weight packing and operator fusion. The values stay the same, and tables and stage tensors stay fp16 in memory.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_GATHERS = ("Gather", "GatherElements")
_DONE = "computes in fp32"


def gathered_only(graph: onnx.GraphProto) -> set[str]:
    """The tensors that are read a few rows at a time, and in no other way."""
    uses = [(name, node.op_type in _GATHERS and at == 0) for node in graph.node for at, name in enumerate(node.input)]
    return {name for name, gathered in uses if gathered} - {name for name, gathered in uses if not gathered}


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type == _HALF:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


def widen(model: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite `model` in place, and return it."""
    graph = model.graph
    if graph.doc_string == _DONE:
        return model
    halves = {value.name for value in (*graph.input, *graph.output) if value.type.tensor_type.elem_type == _HALF}
    tables = gathered_only(graph) & (halves | {each.name for each in graph.initializer if each.data_type == _HALF})
    for tensor in graph.initializer:
        if tensor.name not in tables:
            _widen_tensor(tensor)

    def cast(source: str, target: str, to: int) -> onnx.NodeProto:
        return helper.make_node("Cast", [source], [target], name=f"cast:{target}", to=to)

    wide = {name: f"{name}:wide" for name in halves - tables}
    nodes = [cast(value.name, wide[value.name], _FLOAT) for value in graph.input if value.name in wide]
    for node in graph.node:
        for attribute in node.attribute:
            _widen_tensor(attribute.t)
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == _HALF:
                attribute.i = _FLOAT
        node.input[:] = [wide.get(name, name) for name in node.input]
        node.output[:] = [wide.get(name, name) for name in node.output]
        nodes.append(node)
        if tables.intersection(node.input[:1]):
            result, node.output[0] = node.output[0], f"{node.output[0]}:half"
            nodes.append(cast(node.output[0], result, _FLOAT))
    nodes += [cast(wide[value.name], value.name, _HALF) for value in graph.output if value.name in wide]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer, _DONE))
    return model
