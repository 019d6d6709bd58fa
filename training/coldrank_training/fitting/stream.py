"""Encoded training rows, streamed from disk in shuffled batches.

A time-ordered log is shuffled on two levels. Random *blocks* of consecutive rows are read into a *window*, and the
window's rows are shuffled. A log that fits one window stays in memory, or on the GPU, and is shuffled exactly.
The rows of a request are shuffled as one, and reach a batch together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from coldrank.events.batch import Events
from coldrank.events.requests import by_request
from coldrank.features.encoder import Encoder, Tensors
from coldrank.features.store import FeatureStore
from coldrank.features.values import Array, take
from coldrank_export.staged import Batch
from coldrank_training.data.log import StoredLog
from coldrank_training.fitting import distributed
from coldrank_training.fitting.targets import targets_of

WINDOW_BYTES = 256 << 20
BLOCK_ROWS = 1024
_CHUNK = 32768
_LONGEST_REQUEST = 128  # rows. A longer one is learned in pieces


@dataclass(frozen=True)
class Window:
    """Rows in memory. Every tensor of a row is 32 bits wide, so they lie side by side and one gather makes a batch."""

    matrix: Tensor
    layout: dict[str, tuple[slice, torch.dtype]]

    def column(self, name: str) -> Tensor:
        columns, dtype = self.layout[name]
        return self.matrix[:, columns].view(dtype)

    def take(self, rows: Tensor) -> Batch:
        """The encoder's tensors, those of `targets_of`, and a row's own `uniform` draw.

        A log with requests adds `new_request`, and `new_user` for where the user's tensors differ from the row before.
        """
        batch = Window(self.matrix.index_select(0, rows.to(self.matrix.device)), self.layout)
        return {name: batch.column(name).contiguous() for name in self.layout}

    def batches(self, count: int, random: np.random.Generator) -> list[Array]:
        """All its rows, shuffled and divided. If it has fewer requests than that, some are used again."""
        if "new_request" not in self.layout:
            return np.array_split(random.permutation(len(self.matrix)), count)
        firsts = self.column("new_request")[:, 0].nonzero()[:, 0].cpu().numpy()
        order = np.resize(random.permutation(len(firsts)), max(len(firsts), count))
        sizes = np.diff(firsts, append=len(self.matrix))[order]
        starts = np.cumsum(sizes) - sizes
        rows = np.repeat(firsts[order] - starts, sizes) + np.arange(sizes.sum())
        return np.split(rows, starts[np.arange(1, count) * len(order) // count])


@dataclass(frozen=True)
class Step:
    number: int  # from 1
    window: Window
    rows: Tensor  # of the window
    generator: torch.Generator  # for whatever else this step draws


class Stream:
    """This rank's shard. Ranks take the log's parts in turn, so shards differ in length."""

    def __init__(
        self, encoder: Encoder, log: StoredLog, device: torch.device, store: FeatureStore | None = None
    ) -> None:
        """`store` has the vectors of the rows' users and items, for an encoder that reads any."""
        self.total, self._device = len(log), device
        chances = log.draw(_CHUNK, np.random.default_rng(0), 1).chances if log.read(0, 1).chances is not None else None
        self.mean_offset = 0.0 if chances is None else float(-np.log(chances).mean())
        self._layout: dict[str, tuple[slice, torch.dtype]] = {}
        self._width, self._bounds = 0, [0]  # where each block starts, and where the last one ends
        self._shard = StoredLog.of(map(self._packed, _encoded_shard(encoder, log, store)))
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
        ends = np.arange(BLOCK_ROWS, len(matrix), BLOCK_ROWS)
        if "new_request" in tensors:
            firsts = np.flatnonzero(tensors["new_request"])
            ends = firsts[np.searchsorted(firsts, ends, "right") - 1]
        self._bounds += [*(start + ends).tolist(), stop]
        return Events.of({"matrix": matrix}, tensors["label"][:, 0])

    def _read(self, blocks: Array) -> Window:
        matrix, end = np.empty((np.diff(self._bounds)[blocks].sum(), self._width), np.int32), 0
        for number in np.sort(blocks):
            block = self._shard.read(*self._bounds[number : number + 2])
            matrix[end : (end := end + len(block))] = block.columns["matrix"]
        return Window(torch.from_numpy(matrix).to(self._device), self._layout)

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
                batches = window.batches(len(own), shuffler)
                seeds = shuffler.integers(2**32, size=len(own)).tolist()
                for number, rows, drawn in zip(own.tolist(), batches, seeds, strict=True):
                    if number > done:
                        yield Step(number, window, torch.from_numpy(rows), generator.manual_seed(drawn))


def _encoded_shard(encoder: Encoder, log: StoredLog, store: FeatureStore | None) -> Iterator[Tensors]:
    size = max(min(log.part_rows, len(log) // distributed.count()), 1)
    for start in range(distributed.rank() * size, len(log), distributed.count() * size):
        part = log.read(start, start + size)
        if part.requests is not None:
            part = part.take(by_request(part.requests)[0])
        extra = targets_of(encoder, part) | {"uniform": np.random.default_rng(start).random((len(part), 1), np.float32)}
        for at in range(0, len(part), _CHUNK):
            rows = slice(at, min(at + _CHUNK, len(part)))
            columns = take(part.columns, rows)
            sides = encoder.encode_sides(store.with_vector_features(columns) if store else columns, rows.stop - at)
            tensors = {name: array for side in sides.values() for name, array in side.items()}
            tensors |= take(extra, rows)
            if part.requests is not None:
                tensors |= _request_marks(part.requests[rows], sides["user"], tensors["uniform"])
            yield tensors


def _request_marks(requests: Array, user: Tensors, uniform: Array) -> Tensors:
    """A request's rows also share one `uniform` draw, so that whatever is held out by it is held out whole."""
    places, starts = np.arange(len(requests)), np.r_[True, requests[1:] != requests[:-1]]
    starts = (places - np.maximum.accumulate(places * starts)) % _LONGEST_REQUEST == 0
    other_user = starts.copy()
    for tensor in user.values():
        other_user[1:] |= (tensor[1:] != tensor[:-1]).any(axis=1)
    marks = {"new_request": starts, "new_user": other_user}
    shared = {"uniform": uniform[np.maximum.accumulate(places * starts)]}
    return {name: mark[:, None].astype(np.int32) for name, mark in marks.items()} | shared
