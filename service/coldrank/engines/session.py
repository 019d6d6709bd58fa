"""ONNX Runtime sessions that run where they were told to, or fail."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from coldrank.engines.widen import widen
from coldrank.errors import DeviceError, StoreError
from coldrank.features.encoder import Tensors

_CUDA = "CUDAExecutionProvider"
_HEAVY = {"Gather", "GatherElements", "Gemm", "MatMul", "QGemm"}  # on the CPU, each would copy its table per request


@functools.cache
def cuda_problem() -> str | None:
    """Why CUDA cannot work, as far as that shows without a session."""
    if _CUDA not in ort.get_available_providers():
        return "this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu and not onnxruntime"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver was found"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver found no usable GPU (CUDA error {status})"
    with redirect_stdout(StringIO()):
        ort.preload_dlls()
    return None


@contextmanager
def _on_the_gpu() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        raise DeviceError(f"the CUDA provider failed: {error}") from error


class Session:
    """One graph on one device."""

    def __init__(self, model: onnx.ModelProto, folder: Path, device: str) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # sub-batches are our parallelism
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would keep a plan for every number of candidates
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
        self.device = device
        self.types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in model.graph.input
        }
        self.outputs = [value.name for value in model.graph.output]
        if device == "cuda":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        graph = (model if device == "cuda" else widen(model)).SerializeToString()
        provider = (_CUDA, {"use_tf32": "0"}) if device == "cuda" else "CPUExecutionProvider"
        try:
            self._session = ort.InferenceSession(graph, options, providers=[provider], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            kind = DeviceError if device == "cuda" else StoreError
            raise kind(f"ONNX Runtime cannot load a graph of {folder} on the {device}: {error}") from error
        if device == "cuda":
            self._require_cuda()

    def _require_cuda(self) -> None:
        """Without its libraries, ONNX Runtime logs an error and hands back a working CPU session."""
        if self._session.get_providers()[0] != _CUDA:
            raise DeviceError("the CUDA provider did not start; it needs driver 580 or later and the `cuda` extra")
        for part in self._session.get_provider_graph_assignment_info():
            heavy = {node.op_type for node in part.get_nodes()} & _HEAVY
            if heavy and part.ep_name != _CUDA:
                raise DeviceError(f"ONNX Runtime placed {', '.join(sorted(heavy))} on the CPU; export in fp16 or fp32")

    def place(self, tensors: Tensors) -> dict[str, Any]:
        """Those of `tensors` that the graph reads, in its types and on its device, for any number of calls."""
        placed = self.typed(tensors)
        if self.device != "cuda":
            return placed
        if any(array.size >= 2**31 for array in placed.values()):
            raise DeviceError("the catalog is past the 2^31 values that CUDA's Gather can index; try --engine torch")
        with _on_the_gpu():
            return {name: ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for name, array in placed.items()}

    def typed(self, tensors: Tensors) -> Tensors:
        return {name: np.ascontiguousarray(tensors[name], kind) for name, kind in self.types.items() if name in tensors}

    def run(self, inputs: dict[str, Any]) -> Tensors:
        """Outputs on the host, from inputs that `typed` or `place` gave."""
        outputs = self.run_bound(inputs) if self.device == "cuda" else self._session.run(self.outputs, inputs)
        return dict(zip(self.outputs, outputs, strict=True))

    def run_bound(self, inputs: dict[str, Any]) -> Any:
        """Run through an IOBinding, which reads device memory where it lies. It has no lock, so none is shared."""
        binding = self._session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        for name in self.outputs:
            binding.bind_output(name, "cpu")
        with _on_the_gpu():
            self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def probe_cuda() -> None:
    """Raise `DeviceError` unless a matrix product really runs on the CUDA provider."""
    if problem := cuda_problem():
        raise DeviceError(problem)
    text = '<ir_version: 10, opset_import: ["" : 18]> probe (float16[8, 8] x) => (float16[8, 8] y) { y = MatMul(x, x) }'
    session = Session(onnx.parser.parse_model(text), Path(), "cuda")
    session.run(session.place({"x": np.eye(8)}))
