"""`coldrank`, with ONNX Runtime's CPU provider in the place of its CUDA provider. It goes with `driver.c`.

So all of our own GPU code runs, down to the catalog that is bound by its address. Each run of a graph is noted in the
file `runs`. While the file `error` or `failed` exists, it raises that file's text. Workers import this module too.
"""

import os
import threading
from pathlib import Path

import onnxruntime

from coldrank import cli
from coldrank.engines import session

FOLDER = Path(os.environ["GPU_FOLDER"])
bind_input, run = onnxruntime.IOBinding.bind_input, onnxruntime.InferenceSession.run_with_iobinding


def noted_run(self, binding):
    for problem in (FOLDER / "error", FOLDER / "failed"):
        if problem.exists():
            raise RuntimeError(problem.read_text())
    run(self, binding)
    with open(FOLDER / "runs", "a") as runs:
        name, rows = self.get_outputs()[0].name, binding.get_outputs()[0].shape()[0]
        print(threading.get_native_id(), name, rows, file=runs)


session._CUDA = "CPUExecutionProvider"
onnxruntime.IOBinding.bind_input = lambda self, name, _, *rest: bind_input(self, name, "cpu", *rest)
onnxruntime.InferenceSession.run_with_iobinding = noted_run

if __name__ == "__main__":
    cli.main()
