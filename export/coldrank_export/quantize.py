"""The pair stage's matrix products in int8, for CPUs.

The scales are fixed here, from validation rows. Scales taken from each batch would make a score depend on the other
candidates.
"""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import onnx
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from coldrank.engines.widen import widen
from coldrank.errors import ExportError
from coldrank.features.encoder import Tensors

_CALLS = 3000


class _Feed:
    def __init__(self, calls: Iterator[Tensors]) -> None:
        self._calls = calls

    def get_next(self) -> Tensors | None:
        return next(self._calls, None)


def quantize(model: onnx.ModelProto, calls: Iterable[Tensors]) -> onnx.ModelProto:
    graph = widen(model).graph
    types = {v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in graph.input}
    feeds = ({name: call[name].astype(kind) for name, kind in types.items()} for call in islice(calls, _CALLS))
    # The last product stays in floating point: 256 levels of logit would tie most candidates.
    products = [node.name for node in graph.node if node.op_type in ("Gemm", "MatMul")][:-1]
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
                _Feed(feeds),
                quant_format=QuantFormat.QOperator,
                nodes_to_quantize=products,
                op_types_to_quantize=["Gemm", "MatMul", "Relu"],
                per_channel=True,
                reduce_range=True,  # 7-bit weights, or CPUs without VNNI would saturate
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)
