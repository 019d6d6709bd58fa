"""Cutting queries into tiles, and putting their scores together again."""

import numpy as np
import torch

from coldrank.bundle.bundle import Bundle
from coldrank.engines import driver
from coldrank.engines.base import EngineOptions, Query, Scored
from coldrank.engines.torch.batcher import Batcher
from coldrank.engines.torch.cuda import FIRST_GPU, probe_cuda, release_memory
from coldrank.engines.torch.network import Network
from coldrank.engines.torch.runner import SIZES, Runner
from coldrank.errors import DeviceError
from coldrank.features.encoder import Tensors
from coldrank.features.values import take
from coldrank.tensors import ROWS

_WIDTH = 1024  # candidates per tile; a GPU sorts so few in one kernel


class TorchEngine:
    """`half` (by default, on CUDA) keeps an fp16 bundle in fp16. Without `graphs`, CUDA kernels launch one by one."""

    name = "torch"
    native_path: str | None = None
    seconds_per_candidate: float | None = None
    concurrency = 8  # one request runs while the others gather into the next batch

    def __init__(
        self, bundle: Bundle, options: EngineOptions, *, half: bool | None = None, graphs: bool = True
    ) -> None:
        if bundle.card.precision == "int8":
            raise DeviceError("--engine torch cannot run an int8 bundle; export in fp16, or use the default engine")
        self.device, self.note = "cpu", ""
        if options.device != "cpu":
            try:
                probe_cuda()
                self.device = "cuda"
            except DeviceError as error:
                if options.device == "cuda":
                    raise DeviceError(f"CUDA is not in use: {error}") from error
                self.note = str(error)
        cuda = self.device == "cuda"
        self._width = min(options.sub_batch or _WIDTH, _WIDTH)
        if options.threads:
            torch.set_num_threads(options.threads)
        # Partial sums in fp16 could overflow where the export's check, which looks at whole sums, found room.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        try:
            network = Network(bundle, FIRST_GPU if cuda else torch.device("cpu"), cuda if half is None else half)
            self._runners = {
                inline: Runner(network, self._width, inline, graphs)
                for inline in ((True, False) if len(bundle.snapshot.items) else (True,))
            }
        except RuntimeError as error:  # such as a lack of memory
            reason = str(error).partition("\n")[0]
            raise DeviceError(f"torch cannot load {bundle.folder.path} on the {self.device}: {reason}") from error
        self._batchers = {inline: Batcher(runner, SIZES[-1]) for inline, runner in self._runners.items()}

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """The item stage is part of the captured graph."""
        return encoded

    def score(self, query: Query) -> Scored:
        starts = range(0, len(query.rows), self._width)
        tiles = [_tile(query, slice(start, start + self._width)) for start in starts]
        try:
            ranked = self._batchers[query.items is not None].run(tiles)
        except RuntimeError:
            driver.check()
            raise
        scores = np.concatenate([scores for scores, _ in ranked])
        if query.top_k is None or query.top_k >= min(len(scores), self._width):
            return Scored(scores)
        # The best of a request are among the best of its tiles.
        best = np.concatenate([order[: query.top_k] + start for (_, order), start in zip(ranked, starts, strict=True)])
        return Scored(scores[best], best)

    def close(self) -> None:
        if self.device == "cuda":
            self._batchers.clear()
            while self._runners:
                self._runners.popitem()[1].close()
            release_memory()


def _tile(query: Query, piece: slice) -> Tensors:
    rows = query.rows[piece]
    tile = query.user | take(query.pair or {}, piece)
    tile["bids"] = np.ones(len(rows)) if query.bids is None else query.bids[piece]
    if query.items is None:
        return tile | {ROWS: rows}
    return tile | take(query.items, rows) | {ROWS: np.arange(len(rows), dtype=np.int32)}
