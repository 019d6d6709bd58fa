"""The constants of an ONNX graph, as arrays."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from coldrank.features.values import Array


def _array(tensor: onnx.TensorProto, folder: Path) -> Array:
    """A table that lies in a file of its own is mapped, so that workers share it."""
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    place, kind = ExternalDataInfo(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    mapped = np.memmap(folder / place.location, kind, "r", place.offset or 0, math.prod(tensor.dims))
    return np.asarray(mapped).reshape(tuple(tensor.dims))


def constants_of(model: onnx.ModelProto, folder: Path) -> dict[str, Array]:
    """The initializers, and whatever the graph computes from them alone. The exporter folds only small tensors."""
    constants = {tensor.name: _array(tensor, folder) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if all(name in constants for name in node.input if name):
            from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

            evaluator = ReferenceEvaluator(node, opsets={each.domain: each.version for each in model.opset_import})
            results = evaluator.run(None, {name: constants[name] for name in node.input if name})
            constants |= zip(node.output, map(np.asarray, results), strict=True)
    return constants
