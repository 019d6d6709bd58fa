"""ONNX Runtime, on the CPU or with the CUDA provider."""

import functools
from typing import Any

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import STAGES
from coldrank.engines.base import EngineOptions, Query, Scored, usable_cores
from coldrank.engines.fanout import Fanout
from coldrank.engines.gpu_pool import GpuPool
from coldrank.engines.session import Session, probe_cuda
from coldrank.errors import DeviceError
from coldrank.features.encoder import Tensors
from coldrank.features.values import Array, take
from coldrank.heads import empty_scores
from coldrank.tensors import ROWS, SCORES

_SUB_BATCH = {"cpu": 512, "cuda": 16384}
_GPU_THREADS = 4  # enough for one request's copies to overlap another's kernels; each has its own memory on the GPU


class OrtEngine:
    name = "onnxruntime"
    native_path: str | None = None
    seconds_per_candidate: float | None = None

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.note, self._heads = "", bundle.snapshot.encoder.heads
        self._pool: Fanout | GpuPool
        if options.device != "cpu":
            try:
                self._open_on_gpu(bundle, options)
                return
            except DeviceError as error:
                if options.device == "cuda":
                    raise DeviceError(f"CUDA is not in use: {error}") from error
                self.note = str(error)
        self._load(bundle, "cpu", options.threads or usable_cores(), options.sub_batch)
        self._pool = Fanout(self.concurrency, self._sub_batch)

    def _load(self, bundle: Bundle, device: str, threads: int, sub_batch: int | None) -> None:
        self.device, self.concurrency, self._sub_batch = device, threads, sub_batch or _SUB_BATCH[device]
        self._user, self._item, self._pair = (Session.of(bundle, stage, device) for stage in STAGES)
        self.catalog: dict[str, Any] = self._pair.place(bundle.catalog()) if bundle.snapshot.term_rows else {}

    def _open_on_gpu(self, bundle: Bundle, options: EngineOptions) -> None:
        """A missing library or kernel shows only in a call, so every stage runs while `auto` can still choose."""
        probe_cuda()
        self._load(bundle, "cuda", options.threads or _GPU_THREADS, options.sub_batch)
        encoder = bundle.snapshot.encoder
        blank = encoder.encode_sides(encoder.blank(), 1)

        def every_stage(size: int) -> None:
            rows = np.zeros(size, np.int32)
            shared, pair = self._shared(blank["user"]), self._pair.typed(take(blank["pair"], rows))
            for items in filter(None, (self._item_tensors(take(blank["item"], rows)), self.catalog)):
                self._pair.run({**shared, **items, **pair, ROWS: rows})

        self._pool = pool = GpuPool(self.concurrency, self._sub_batch)
        try:
            pool.warm_up(every_stage)
        except DeviceError:
            pool.close()
            raise

    def user_tensors(self, encoded: Tensors) -> Tensors:
        return encoded | self._user.run(self._user.typed(encoded))

    def _shared(self, user: Tensors) -> Tensors:
        return self._pair.typed(self.user_tensors(user))

    def _item_tensors(self, encoded: Tensors) -> Tensors:
        return self._pair.typed(encoded | self._item.run(self._item.typed(encoded)))

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """The pair stage's item tensors, as the catalog holds them."""
        count, tables = len(encoded["item_ids"]), dict[str, Array]()

        def work(piece: slice | Array) -> None:
            for name, part in self._item_tensors(take(encoded, piece)).items():
                tables.setdefault(name, np.empty((count, *part.shape[1:]), part.dtype))[piece] = part

        self._pool.run(work, count)
        return tables

    def score(self, query: Query) -> Scored:
        shared = functools.cache(lambda: self._shared(query.user))  # on one of the pool's threads, like all calls
        scores = empty_scores(len(query.rows), self._heads)

        def work(piece: slice | Array) -> None:
            rows, items = query.rows[piece], self.catalog
            if query.items is not None:  # they may be many, and a GPU would be sent them all
                rows, items = np.arange(len(rows), dtype=np.int32), take(query.items, rows)
            pair = self._pair.typed(take(query.pair, piece)) if query.pair else {}
            scores[piece] = self._pair.run({**shared(), **items, **pair, ROWS: rows})[SCORES]

        self._pool.run(work, len(scores))
        return Scored(scores)

    def close(self) -> None:
        self._pool.close()
        if self.device == "cuda":  # its memory is given back now, whoever still refers to this engine
            self.catalog = {}
            for session in (self._user, self._item, self._pair):
                session.close()
