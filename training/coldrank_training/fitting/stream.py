"""Encoded training rows, streamed from disk in shuffled batches.

A time-ordered log is shuffled on two levels. Random *blocks* of consecutive rows are read into a *window*, and the
window's rows are shuffled. A log that fits one window stays in memory, or on the GPU, and is shuffled exactly.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder, Tensors
from coldrank.features.values import Array, take
from coldrank_export.staged import Batch
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting import distributed

WINDOW_BYTES = 256 << 20
BLOCK_ROWS = 1024
_CHUNK = 32768


@dataclass(frozen=True)
class Window:
    """Rows in memory. Every tensor of a row is 32 bits wide, so they lie side by side and one gather makes a batch."""

    matrix: Tensor
    layout: dict[str, tuple[slice, torch.dtype]]

    def column(self, name: str) -> Tensor:
        columns, dtype = self.layout[name]
        return self.matrix[:, columns].view(dtype)

    def take(self, rows: Tensor) -> Batch:
        """The encoder's tensors, then `label`, a row's own `uniform` draw, and `teacher` if the log has one."""
        batch = Window(self.matrix.index_select(0, rows.to(self.matrix.device)), self.layout)
        return {name: batch.column(name).contiguous() for name in self.layout}


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    window: Window
    rows: Tensor  # of the window
    generator: torch.Generator  # for whatever else this step draws


class Stream:
    """This rank's shard. Ranks take the log's parts in turn, so shards differ in length."""

    def __init__(self, encoder: Encoder, log: StoredLog, device: torch.device) -> None:
        self.total, self._device = len(log), device
        self._layout: dict[str, tuple[slice, torch.dtype]] = {}
        self._width, self._bounds = 0, [0]  # where each block starts, and where the last one ends
        self._shard = StoredLog.of(map(self._packed, _encoded_shard(encoder, log)))
        rows = len(self._shard)
        self.weight = rows * distributed.count() / self.total  # of its loss, so that the ranks' mean is the rows' mean
        self._blocks = np.arange(len(self._bounds) - 1)
        self._windows = min(math.ceil(4 * self._width * rows / WINDOW_BYTES), len(self._blocks))
        self._resident = self._read(self._blocks) if self._windows == 1 else None
        if self._resident:
            self._shard = StoredLog([])  # which frees its file

    def _packed(self, tensors: Tensors) -> Events:
        self._width = 0
        for name, array in tensors.items():
            self._layout[name] = slice(self._width, self._width + array.shape[1]), torch.tensor(array[:0]).dtype
            self._width += array.shape[1]
        matrix = np.concatenate([array.view(np.int32) for array in tensors.values()], axis=1)
        start, stop = self._bounds[-1], self._bounds[-1] + len(matrix)
        self._bounds += [*range(start + BLOCK_ROWS, stop, BLOCK_ROWS), stop]
        return Events.of({"matrix": matrix}, tensors["label"][:, 0])

    def _read(self, blocks: Array) -> Window:
        matrix, end = np.empty((len(blocks) * BLOCK_ROWS, self._width), np.int32), 0
        for number in np.sort(blocks):
            block = self._shard.read(*self._bounds[number : number + 2])
            matrix[end : (end := end + len(block))] = block.columns["matrix"]
        return Window(torch.from_numpy(matrix[:end]).to(self._device), self._layout)

    def steps(self, per_epoch: int, seed: int, done: int = 0) -> Iterator[Step]:
        """Without end, from step `done + 1`. Every rank takes `per_epoch` steps over its shard, so that none waits for
        another that has run out. A step depends on nothing but its number, so a fit can resume at any."""
        generator = torch.Generator()
        for epoch in count(done // per_epoch):
            random = np.random.default_rng([seed, distributed.rank(), epoch])
            numbers = np.arange(epoch * per_epoch, (epoch + 1) * per_epoch) + 1
            windows, order = min(self._windows, per_epoch), random.permutation(self._blocks)
            plan = np.array_split(order, windows), np.array_split(numbers, windows), random.spawn(windows)
            for blocks, own, shuffler in zip(*plan, strict=True):
                if own[-1] <= done:
                    continue
                window = self._resident or self._read(blocks)
                batches = np.array_split(shuffler.permutation(len(window.matrix)), len(own))
                seeds = shuffler.integers(2**32, size=len(own)).tolist()
                for number, rows, drawn in zip(own.tolist(), batches, seeds, strict=True):
                    if number > done:
                        yield Step(number, window, torch.from_numpy(rows), generator.manual_seed(drawn))


def _encoded_shard(encoder: Encoder, log: StoredLog) -> Iterator[Tensors]:
    size = max(min(log.part_rows, len(log) // distributed.count()), 1)
    for start in range(distributed.rank() * size, len(log), distributed.count() * size):
        part = log.read(start, start + size)
        extra = {"label": part.labels, "uniform": np.random.default_rng(start).random(len(part), np.float32)}
        extra |= {} if part.teacher is None else {"teacher": part.teacher}
        for at in range(0, len(part), _CHUNK):
            rows = slice(at, min(at + _CHUNK, len(part)))
            tensors = encoder.encode(take(part.columns, rows), rows.stop - at)
            yield tensors | {name: values[rows, None] for name, values in extra.items()}
