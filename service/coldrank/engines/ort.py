"""The default engine: ONNX Runtime, on the CPU or with the CUDA provider."""

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import STAGES
from coldrank.engines.base import EngineOptions, Query, Scored, usable_cores
from coldrank.engines.fanout import Fanout
from coldrank.engines.session import Session, cuda_problem
from coldrank.errors import DeviceError
from coldrank.features.values import take

_SUB_BATCH = {"cpu": 512, "cuda": 16384}


class OrtEngine:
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
        self._catalog = self._pair.place(bundle.catalog()) if len(bundle.assets.items) else {}
        # A missing GPU library shows only at the first call, and `auto` can still choose the CPU now.
        encoder = bundle.assets.encoder
        self._user.run(self._user.typed(encoder.encode(encoder.blank(), 1)))

    def score(self, query: Query) -> Scored:
        shared = self._pair.typed(query.user | self._user.run(self._user.typed(query.user)))
        scores = np.empty(len(query.rows), np.float32)

        def work(piece: slice) -> None:
            rows, items = query.rows[piece], self._catalog
            if query.items is not None:
                encoded = take(query.items, rows)
                items = self._pair.typed(encoded | self._item.run(self._item.typed(encoded)))
                rows = np.arange(len(rows), dtype=np.int32)
            pair = self._pair.typed(take(query.pair, piece)) if query.pair else {}
            scores[piece] = self._pair.run({**shared, **items, **pair, "pair_rows": rows})["pair_scores"]

        self._fanout.run(work, len(scores), self._sub_batch)
        return Scored(scores)

    def close(self) -> None:
        self._fanout.close()
