"""The constants of an ONNX graph, as arrays."""

from pathlib import Path

import numpy as np
import onnx

from coldrank.bundle.constants import stored_array
from coldrank.features.encoder import Tensors
from coldrank.features.values import Array


def constants_of(model: onnx.ModelProto, folder: Path, tables: Tensors | None = None) -> dict[str, Array]:
    """The initializers, and whatever the graph computes from them alone. The exporter folds only small tensors.

    `tables` are as `Bundle.tables` gives them.
    """
    constants = dict(tables or {})
    constants |= {
        each.name: stored_array(each, folder) for each in model.graph.initializer if each.name not in constants
    }
    for node in model.graph.node:
        if all(name in constants for name in node.input if name):
            from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

            evaluator = ReferenceEvaluator(node, opsets={each.domain: each.version for each in model.opset_import})
            results = evaluator.run(None, {name: constants[name] for name in node.input if name})
            constants |= zip(node.output, map(np.asarray, results), strict=True)
    return constants
