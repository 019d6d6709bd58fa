"""`coldrank serve`, with OpenVINO in place of the native core: the same front, graphs and catalog.

OpenVINO picks its own precision, which is bf16 on a CPU that has it.
"""

import threading
import time

import numpy as np
import openvino

import coldrank.ranker
from coldrank import cli
from coldrank.bundle.bundle import Bundle
from coldrank.engines.base import EngineOptions, Query, Scored
from coldrank.engines.ort import OrtEngine


class OpenVinoEngine(OrtEngine):
    name = "openvino"

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        super().__init__(bundle, options)
        settings = {
            "INFERENCE_NUM_THREADS": self.concurrency,
            "NUM_STREAMS": self.concurrency,
            "ENABLE_CPU_PINNING": False,
        }
        self._model = openvino.Core().compile_model(bundle.folder.file("pair.onnx"), "CPU", settings)
        self._own = threading.local()
        # So that the front keeps its brief requests on the event loop, as it does for the native engine.
        encoder = bundle.snapshot.encoder
        query = Query(encoder.encode_entity("user", encoder.blank(), 1), np.arange(1000, dtype=np.int32))
        self.seconds_per_candidate = min(self._seconds(query) for _ in range(5)) / len(query.rows)

    def _seconds(self, query: Query) -> float:
        started = time.perf_counter()
        self.score(query)
        return time.perf_counter() - started

    def score(self, query: Query) -> Scored:
        """The candidates' rows are gathered here, since OpenVINO would convert a whole fp16 table on every call."""
        if not hasattr(self._own, "request"):
            self._own.request = self._model.create_infer_request()
        shared = self._pair.typed(self.user_tensors(query.user))
        tables, parts = self.catalog if query.items is None else query.items, []
        for rows in np.array_split(query.rows, -(-len(query.rows) // self._sub_batch)):
            inputs = {name: table.take(rows, axis=0) for name, table in tables.items()}
            inputs["pair_rows"] = np.arange(len(rows), dtype=np.int32)
            parts.append(self._own.request.infer(shared | inputs, share_inputs=True)["pair_scores"])
        return Scored(np.concatenate(parts))


coldrank.ranker.open_engine = OpenVinoEngine  # also in each worker, which imports this file

if __name__ == "__main__":
    cli.main()
