"""The calls that only a GPU can run."""

import threading
from collections.abc import Callable, Iterable

import torch

from coldrank.engines import driver
from coldrank.errors import DeviceError

FIRST_GPU = torch.device("cuda", 0)
_ONE_CAPTURE_AT_A_TIME = threading.RLock()  # torch's rule, for the whole process
_WARM_UP_RUNS = 3
_idle_streams: list[torch.cuda.Stream] = []


def probe_cuda(device: torch.device = FIRST_GPU) -> str:
    """The GPU's name, once real kernels have run on it. Raises `DeviceError` with the cause.

    `torch.cuda.is_available` is true also for a card that this build has no kernels for.
    """
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise DeviceError("this build of torch has no CUDA")
    if not torch.cuda.is_available():
        raise DeviceError(f"torch, which was built for CUDA {torch.version.cuda}, found no GPU with a driver for that")
    name = "the GPU"
    try:
        major, minor = torch.cuda.get_device_capability(device)
        name = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).relu().sum().item()
    except RuntimeError as error:
        reason, builds = str(error).partition("\n")[0], " ".join(torch.cuda.get_arch_list())
        raise DeviceError(f"torch cannot run on {name}: {reason}. This build has kernels for {builds}") from error
    return name


class Lane:
    """A stream that nothing else uses, with the CUDA graphs that run on it.

    `torch.cuda.Stream()` would not do, since it hands out 32 streams in turn. After some swaps, a new model would be
    captured on the stream that is serving, and graphs on one stream also share cuBLAS's workspace.
    """

    def __init__(self) -> None:
        with _ONE_CAPTURE_AT_A_TIME:
            self.stream = _idle_streams.pop() if _idle_streams else _new_stream()
        self.stream.wait_stream(torch.cuda.current_stream(FIRST_GPU))  # for all that has been uploaded so far
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def capture(self, compute: Callable[[int], None], sizes: Iterable[int]) -> None:
        """Make a graph of `compute(size)` for each size. They share their scratch memory, so only one may run at a
        time, and `compute` must leave its results in tensors that exist already."""
        pool = torch.cuda.graph_pool_handle()
        with _ONE_CAPTURE_AT_A_TIME, torch.cuda.stream(self.stream):
            for size in sorted(sizes, reverse=True):  # the smaller fit into the memory of the largest
                for _ in range(_WARM_UP_RUNS):  # cuBLAS sets itself up, and kernels load, on first use
                    compute(size)
                self.graphs[size] = graph = torch.cuda.CUDAGraph()
                # In the default mode, threads that are serving an earlier model would break the capture.
                with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                    compute(size)
                graph.replay()  # the first replay uploads it
            self.stream.synchronize()

    def close(self) -> None:
        """The graphs go first, since deleting one clears its stream's workspace."""
        with _ONE_CAPTURE_AT_A_TIME:
            self.graphs.clear()
            _idle_streams.append(self.stream)


def _new_stream() -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(driver.create_stream(), FIRST_GPU)  # type: ignore[no-untyped-call]


def release_memory() -> None:
    """Give back to the driver what torch has kept of deleted tensors."""
    with _ONE_CAPTURE_AT_A_TIME:
        torch.cuda.empty_cache()
