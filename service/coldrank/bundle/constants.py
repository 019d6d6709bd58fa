"""Reading a constant of a graph."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from coldrank.features.values import Array


def stored_array(tensor: onnx.TensorProto, folder: Path) -> Array:
    """A table that lies in a file of its own is mapped, so that workers share it."""
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    place, kind = ExternalDataInfo(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    mapped = np.memmap(folder / place.location, kind, "r", place.offset or 0, math.prod(tensor.dims))
    return np.asarray(mapped).reshape(tuple(tensor.dims))
