"""The threads that call ONNX Runtime on a GPU."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from coldrank.features.values import Array

_SMALLEST = 64  # candidates


class GpuPool:
    """A first call is slow on each thread, which opens its streams, and at each size, for which cuBLAS loads kernels.

    So all calls run on a fixed set of threads, padded to one of a few sizes, and `warm_up` tries every pair of them.
    """

    def __init__(self, threads: int, most: int) -> None:
        """`most` is the largest size. Below it, each size is at most half as large again as the one before."""
        steps = (
            size << doublings for doublings in range(most.bit_length()) for size in (_SMALLEST, _SMALLEST * 3 // 2)
        )
        self.sizes = [*(size for size in steps if size < most), most]
        self._count, self._threads = threads, ThreadPoolExecutor(threads, "coldrank-gpu")

    def run(self, work: Callable[[Array], None], count: int) -> None:
        """Call `work` on even parts of `range(count)`. A part is padded by repeating its last position."""
        parts = np.array_split(np.arange(count), -(-count // self.sizes[-1]))
        list(self._threads.map(work, map(self._padded, parts)))

    def _padded(self, part: Array) -> Array:
        size = next(size for size in self.sizes if size >= len(part))
        return np.arange(part[0], part[0] + size).clip(max=part[-1])

    def warm_up(self, work: Callable[[int], None]) -> None:
        """Call `work` with every size on every thread. The largest comes first, so the others fit into its memory."""
        everyone = threading.Barrier(self._count)

        def on_one_thread(_: int) -> None:
            everyone.wait()
            for size in reversed(self.sizes):
                work(size)

        list(self._threads.map(on_one_thread, range(self._count)))

    def close(self) -> None:
        self._threads.shutdown()
