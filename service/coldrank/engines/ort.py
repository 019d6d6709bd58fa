"""ONNX Runtime, on the CPU or with the CUDA provider."""

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import STAGES
from coldrank.engines.base import EngineOptions, Query, Scored, usable_cores
from coldrank.engines.fanout import Fanout
from coldrank.engines.session import Session, cuda_problem
from coldrank.errors import DeviceError
from coldrank.features.encoder import Tensors
from coldrank.features.values import take
from coldrank.tensors import ROWS, SCORES

_SUB_BATCH = {"cpu": 512, "cuda": 16384}


class OrtEngine:
    name = "onnxruntime"
    native_path: str | None = None
    seconds_per_candidate: float | None = None

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.note = ""
        try:
            self._load(bundle, "cpu" if options.device == "cpu" else "cuda")
        except DeviceError as error:
            if options.device != "auto":
                raise DeviceError(f"CUDA is not in use: {error}") from error
            self.note = str(error)
            self._load(bundle, "cpu")
        self.concurrency = options.threads or usable_cores()
        self._sub_batch = options.sub_batch or _SUB_BATCH[self.device]
        self._fanout = Fanout(self.concurrency)

    def _load(self, bundle: Bundle, device: str) -> None:
        if device == "cuda" and (problem := cuda_problem()):
            raise DeviceError(problem)
        self.device = device
        self._user, self._item, self._pair = (Session(bundle.graph(s), bundle.folder.path, device) for s in STAGES)
        self.catalog = self._pair.place(bundle.catalog()) if len(bundle.snapshot.items) else {}
        # A missing GPU library shows only at the first call, and `auto` can still choose the CPU now.
        encoder = bundle.snapshot.encoder
        self._user.run(self._user.typed(encoder.encode(encoder.blank(), 1)))

    def user_tensors(self, encoded: Tensors) -> Tensors:
        return encoded | self._user.run(self._user.typed(encoded))

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """The pair stage's item tensors, as the catalog holds them."""
        parts: dict[int, Tensors] = {}

        def work(piece: slice) -> None:
            some = take(encoded, piece)
            parts[piece.start] = self._pair.typed(some | self._item.run(self._item.typed(some)))

        self._fanout.run(work, len(encoded["item_ids"]), self._sub_batch)
        return {name: np.concatenate([parts[start][name] for start in sorted(parts)]) for name in parts[0]}

    def score(self, query: Query) -> Scored:
        shared = self._pair.typed(self.user_tensors(query.user))
        scores = np.empty(len(query.rows), np.float32)

        def work(piece: slice) -> None:
            rows, items = query.rows[piece], self.catalog
            if query.items is not None:  # they may be many, and a GPU would be sent them all
                rows, items = np.arange(len(rows), dtype=np.int32), take(query.items, rows)
            pair = self._pair.typed(take(query.pair, piece)) if query.pair else {}
            scores[piece] = self._pair.run({**shared, **items, **pair, ROWS: rows})[SCORES]

        self._fanout.run(work, len(scores), self._sub_batch)
        return Scored(scores)

    def close(self) -> None:
        self._fanout.close()
