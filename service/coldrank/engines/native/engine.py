"""The default engine on a CPU."""

import math
import time

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.engines.base import EngineOptions, Query, Scored
from coldrank.engines.native.choice import choose_kernel, sample_queries
from coldrank.engines.native.constants import constants_of
from coldrank.engines.native.lowering import NoPlan, lower
from coldrank.engines.native.program import Kernel, Program, Sharing, Tensor
from coldrank.engines.ort import OrtEngine
from coldrank.errors import ColdrankError, StoreError
from coldrank.features.values import Array, take
from coldrank.tensors import ROWS

_WORTH_A_THREAD = 0.0004  # seconds of work; a thread takes time to wake, and its cache is cold
_TIMED_CANDIDATES = 1000
_GRAPH_QUERIES = 2


def load_program(bundle: Bundle) -> Program:
    """From the bundle's plan or, where it has none, from its graph. Raises `NoPlan`."""
    model = bundle.graph("pair")
    constants = constants_of(model, bundle.folder.path, bundle.tables("pair"))
    roles = {name: role for name, role in bundle.card.stages["pair"].inputs.items() if name != ROWS}
    inputs = {name: Tensor(role.side, np.dtype(role.type), math.prod(role.shape)) for name, role in roles.items()}
    for name, tensor in inputs.items():  # the encoder's own precision, which saves converting them on every request
        if tensor.side == "pair" and tensor.dtype == np.float16:
            inputs[name] = tensor._replace(dtype=np.dtype(np.float32))
    return Program(bundle.plan() or lower(model.graph, roles, constants), inputs, constants)


class NativeEngine:
    """It takes over the pair stage from `graphs`, which goes on running the other two. Raises `NoPlan`."""

    name, device = "native", "cpu"

    def __init__(self, graphs: OrtEngine, bundle: Bundle, options: EngineOptions) -> None:
        self._graphs, self._path = graphs, bundle.folder.path
        self.note, self.concurrency = graphs.note, graphs.concurrency
        self.prepare_items, self.close = graphs.prepare_items, graphs.close
        self._sharing = Sharing()
        try:
            program, queries = load_program(bundle), sample_queries(bundle, graphs)
            graph_scores = np.stack([graphs.score(query).scores for query in queries[:_GRAPH_QUERIES]])

            def scores_of(kernel: Kernel) -> Array:
                return np.stack([self._run(kernel, query) for query in queries])

            self._kernel = choose_kernel(program, options.native_path, bundle, scores_of, graph_scores)
        except (NoPlan, ColdrankError):
            raise
        except Exception as error:  # numpy, the core and ONNX Runtime each refuse a wrong shape in their own way
            raise StoreError(f"{self._path} is damaged: its pair stage cannot be loaded ({error!r})") from error
        self.native_path: str | None = self._kernel.path
        self.seconds_per_candidate: float | None = (seconds := self._timed(queries[0]))
        self._sharing = Sharing(self.concurrency, math.ceil(_WORTH_A_THREAD / seconds), options.sub_batch or 2**31)

    def _timed(self, query: Query) -> float:
        """Seconds per candidate on one thread. It decides how work is scheduled, and never changes a score."""
        some = np.arange(_TIMED_CANDIDATES) % len(query.rows)
        tensors = self._graphs.user_tensors(query.user) | (query.items or {}) | take(query.pair or {}, some)
        times = []
        for _ in range(3):
            started = time.perf_counter()
            self._kernel.run(tensors, query.rows[some], Sharing())
            times.append(time.perf_counter() - started)
        return min(times) / _TIMED_CANDIDATES

    def _run(self, kernel: Kernel, query: Query) -> Array:
        items = self._graphs.catalog if query.items is None else query.items
        tensors = {**self._graphs.user_tensors(query.user), **items, **(query.pair or {})}
        try:
            scores = kernel.run(tensors, query.rows, self._sharing)
        except ValueError as error:
            raise StoreError(f"{self._path} is damaged: {error}") from error
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def score(self, query: Query) -> Scored:
        return Scored(self._run(self._kernel, query))
