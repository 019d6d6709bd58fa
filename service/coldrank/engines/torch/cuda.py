"""The calls that only a GPU can run."""

import threading
from collections.abc import Callable, Iterable

import torch

_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch's rule, for the whole process
_WARM_UP_RUNS = 3


def cuda_problem() -> str | None:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return "this build of torch has no CUDA"
    return None if torch.cuda.is_available() else "torch found no usable GPU"


def open_stream() -> torch.cuda.Stream:
    """A stream of one's own, which starts after all that has been uploaded so far."""
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def capture(
    compute: Callable[[int], None], sizes: Iterable[int], stream: torch.cuda.Stream
) -> dict[int, torch.cuda.CUDAGraph]:
    """A graph of `compute(size)` for each size. They share their scratch memory, so only one may run at a time, and
    `compute` must leave its results in tensors that exist already."""
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    with _ONE_CAPTURE_AT_A_TIME:
        for size in sorted(sizes, reverse=True):  # the smaller fit into the memory of the largest
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_RUNS):  # cuBLAS sets itself up, and kernels load, on first use
                    compute(size)
            graphs[size] = torch.cuda.CUDAGraph()
            # In the default mode, threads that are serving an earlier model would break the capture.
            with torch.cuda.graph(graphs[size], pool, stream, capture_error_mode="thread_local"):
                compute(size)
    return graphs
