"""ONNX Runtime sessions that run where they were told to, or fail."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Stage
from coldrank.engines import driver
from coldrank.engines.driver import DeviceArray, Gpu
from coldrank.engines.widen import widen
from coldrank.errors import DeviceError, StoreError
from coldrank.features.encoder import Tensors

_CUDA = "CUDAExecutionProvider"
_HEAVY = {"Gather", "GatherElements", "Gemm", "MatMul", "QGemm"}  # on the CPU, each would copy its table per request
_OLDEST_CARD, _OLDEST_DRIVER = (7, 5), (13, 0)  # compute capability, and CUDA version
_NO_KERNELS = "no kernel image"  # in CUDA's message about a card that a library was not compiled for
_GET_THE_PROVIDER = "pip uninstall onnxruntime onnxruntime-gpu, then install coldrank with its [cuda] extra"
# cuBLAS knows more cards than ONNX Runtime's own kernels do, so a matrix product alone would prove little.
_PROBE = """
<ir_version: 10, opset_import: ["" : 18]>
probe (float16[4, 4] table, int32[2, 2] rows) => (float16[2, 4] result) <int64[1] axes = {1}> {
    picked = Gather(table, rows)
    pooled = ReduceSum<keepdims = 0>(picked, axes)
    product = MatMul(pooled, table)
    result = Relu(product)
}
"""


@contextmanager
def _on_the_gpu() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        driver.check()
        raise DeviceError(f"the CUDA provider failed: {error}") from error


def _as_inputs(graph: onnx.GraphProto, tables: Tensors) -> None:
    for tensor in [each for each in graph.initializer if each.name in tables]:
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tables[tensor.name].shape))
        graph.initializer.remove(tensor)


class Session:
    """One graph on one device."""

    def __init__(self, model: onnx.ModelProto, folder: Path, device: str, tables: Tensors | None = None) -> None:
        """`tables` are as `Bundle.tables` gives them. They become inputs of every call, which copies nothing."""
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
        _as_inputs(model.graph, tables := tables or {})
        if device == "cuda":
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            # Or the weights would come from an arena that rounds their size up to a power of two.
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        graph = (model if device == "cuda" else widen(model)).SerializeToString()
        provider = (_CUDA, {"use_tf32": "0"}) if device == "cuda" else "CPUExecutionProvider"
        try:
            self._session = ort.InferenceSession(graph, options, providers=[provider], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            kind = DeviceError if device == "cuda" else StoreError
            raise kind(f"ONNX Runtime cannot load a graph of {folder} on the {device}: {error}") from error
        if device == "cuda":
            self._require_cuda()
        self._tables = self._placed(tables)

    @classmethod
    def of(cls, bundle: Bundle, stage: Stage, device: str) -> "Session":
        return cls(bundle.graph(stage), bundle.folder.path, device, bundle.tables(stage))

    def _require_cuda(self) -> None:
        """Without its libraries, ONNX Runtime logs an error and hands back a working CPU session."""
        if self._session.get_providers()[0] != _CUDA:
            raise DeviceError("the CUDA provider did not start; install coldrank with its [cuda] extra")
        for part in self._session.get_provider_graph_assignment_info():
            heavy = {node.op_type for node in part.get_nodes()} & _HEAVY
            if heavy and part.ep_name != _CUDA:
                raise DeviceError(f"ONNX Runtime placed {', '.join(sorted(heavy))} on the CPU; export in fp16 or fp32")

    def place(self, tensors: Tensors) -> dict[str, Any]:
        """Those of `tensors` that the graph reads, in its types and on its device, for any number of calls."""
        return self._placed(self.typed(tensors))

    def _placed(self, placed: Tensors) -> dict[str, Any]:
        if self.device != "cuda":
            return placed
        if any(array.size >= 2**31 for array in placed.values()):
            raise DeviceError("the catalog is past the 2^31 values that CUDA's Gather can index; try --engine torch")
        return {name: DeviceArray(array) for name, array in placed.items()}

    def typed(self, tensors: Tensors) -> Tensors:
        return {name: np.ascontiguousarray(tensors[name], kind) for name, kind in self.types.items() if name in tensors}

    def run(self, inputs: dict[str, Any]) -> Tensors:
        """Outputs on the host, from inputs that `typed` or `place` gave."""
        inputs = inputs | self._tables if self._tables else inputs
        outputs = self.run_bound(inputs) if self.device == "cuda" else self._session.run(self.outputs, inputs)
        return dict(zip(self.outputs, outputs, strict=True))

    def run_bound(self, inputs: dict[str, Any]) -> Any:
        """Run through an IOBinding, which reads device memory where it lies. It has no lock, so none is shared."""
        with _on_the_gpu():
            binding = self._session.io_binding()
            for name, value in inputs.items():
                if isinstance(value, DeviceArray):
                    binding.bind_input(name, "cuda", 0, value.dtype.type, value.shape, value.address)
                else:
                    binding.bind_cpu_input(name, value)
            for name in self.outputs:
                binding.bind_output(name, "cpu")
            self._session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()

    def close(self) -> None:
        """Free the weights and the working memory."""
        self._session, self._tables = None, {}


def probe_cuda() -> Gpu:
    """The GPU, once real kernels have run on it and given the right answer. Raises `DeviceError` with the cause."""
    gpu = driver.find_gpu()
    if _CUDA not in ort.get_available_providers():
        raise DeviceError(f"{gpu} is there, but this build of ONNX Runtime has no CUDA provider; {_GET_THE_PROVIDER}")
    # Before any session, since CUDA's libraries may end the process on a card that they no longer know.
    if gpu.capability < _OLDEST_CARD:
        raise DeviceError(f"{gpu} is too old for CUDA 13, which needs compute capability 7.5, as in a T4")
    if gpu.cuda < _OLDEST_DRIVER:
        raise DeviceError(f"the NVIDIA driver supports CUDA {gpu.cuda[0]}.{gpu.cuda[1]}; install driver 580 or later")
    _run_kernels(gpu)
    return gpu


@functools.cache  # of a success
def _run_kernels(gpu: Gpu) -> None:
    with redirect_stdout(StringIO()):
        ort.preload_dlls()
    driver.open_context()
    table, rows = np.arange(-8, 8).reshape(4, 4), np.array([[3, 2], [0, 3]])
    try:
        session = Session(onnx.parser.parse_model(_PROBE), Path(), "cuda")
        found = session.run(session.place({"table": table}) | session.typed({"rows": rows}))["result"]
    except DeviceError as error:
        if _NO_KERNELS in str(error):
            raise DeviceError(f"this build of ONNX Runtime has no kernels for {gpu}; use --engine torch") from error
        raise
    if not np.array_equal(found, np.maximum(table[rows].sum(axis=1) @ table, 0)):
        raise DeviceError(f"{gpu} gave a wrong answer to a small test")
