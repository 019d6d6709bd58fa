"""The pair stage's matrix products in int8, for CPUs.

The scales are fixed here, from validation rows. Scales taken from each batch would make a score depend on the other
candidates.
"""

import logging
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import onnx
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from coldrank.engines.widen import widen
from coldrank.errors import ExportError
from coldrank.features.encoder import Tensors

_CALLS = 3000


def _split_sums(graph: onnx.GraphProto) -> None:
    """A Gemm that adds a computed tensor becomes a Gemm and an Add, since only a constant bias can be quantised."""
    constants = {each.name for each in graph.initializer}
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Gemm" and len(node.input) == 3 and node.input[2] not in constants:
            total, node.output[0] = node.output[0], f"{node.output[0]}:product"
            graph.node.insert(at + 1, onnx.helper.make_node("Add", [node.output[0], node.input.pop()], [total]))


def quantize(model: onnx.ModelProto, calls: Iterable[Tensors]) -> onnx.ModelProto:
    graph = widen(model).graph
    types = {v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in graph.input}
    feeds = ({name: call[name].astype(kind) for name, kind in types.items()} for call in islice(calls, _CALLS))
    _split_sums(graph)
    # Only products with a matrix of weights: 256 levels of the final logit would tie most candidates.
    matrices = {each.name for each in graph.initializer if len(each.dims) == 2 and min(each.dims) > 1}
    products = [node for node in graph.node if node.op_type == "Gemm" and node.input[1] in matrices]
    # A ReLU right after a product costs nothing: the product's range starts at zero instead.
    results = {node.output[0] for node in products}
    products += [node for node in graph.node if node.op_type == "Relu" and node.input[0] in results]
    if not products:
        raise ExportError("this model has no hidden layer in its pair stage, so int8 has nothing to speed up")
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # it advises pre-processing that these graphs do not need
        try:
            quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=QuantFormat.QOperator,
                nodes_to_quantize=[node.name for node in products],
                op_types_to_quantize=["Gemm", "Relu"],
                per_channel=True,
                reduce_range=True,  # 7-bit weights, or CPUs without VNNI would saturate
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)
