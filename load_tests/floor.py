"""The matmul floor: the pair stage's bare fp32 matrix products in numpy, on one thread."""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_info  # type: ignore[import-untyped]

# The 8 crosses through the three layers to the logit, then the dot product of the user's and the item's vector.
PRODUCTS = [*pairwise((8 * 16, 256, 128, 64, 1)), (32, 1)]
CANDIDATES = 1000


def matmul_floor(seconds: float, *, avx2: bool = False) -> tuple[float, str]:
    """Median ms, and the BLAS kernel. It runs in a new process, free of variables that pin OpenBLAS to a slower one."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    env |= {"OPENBLAS_CORETYPE": "Haswell"} if avx2 else {}
    env |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")
    ms, kernel = json.loads(subprocess.check_output([sys.executable, __file__, str(seconds)], env=env))
    return ms, kernel


def _time(seconds: float) -> tuple[float, str]:
    random = np.random.default_rng(0)
    operands = [
        [random.random(shape, np.float32) for shape in ((CANDIDATES, inputs), (inputs, outputs), (CANDIDATES, outputs))]
        for inputs, outputs in PRODUCTS
    ]
    times: list[float] = []
    while sum(times) < seconds:
        started = time.perf_counter()
        for left, right, out in operands:
            np.matmul(left, right, out=out)
        times.append(time.perf_counter() - started)
    kernels = [f"{each['internal_api']} {each['version']}, {each.get('architecture')}" for each in threadpool_info()]
    return float(np.median(times)) * 1000, "; ".join(kernels) or "unknown"


if __name__ == "__main__":
    print(json.dumps(_time(float(sys.argv[1]))))
