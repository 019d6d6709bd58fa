"""Scoring tiles through buffers that never move, which is what a CUDA graph needs."""

import math
from contextlib import nullcontext

import numpy as np
import torch

from coldrank.engines.torch.cuda import Lane
from coldrank.engines.torch.graph import torch_type
from coldrank.engines.torch.network import Network
from coldrank.features.encoder import Tensors
from coldrank.features.values import Array

SIZES = (1, 2, 4, 6, 10, 16, 32)  # tiles per call; any other number is padded to the next
_ALIGNMENT = 256  # bytes, as for a tensor of its own


class Runner:
    """For one thread at a time. A call is one copy to the device, one replay and one copy back.

    Padding keeps what an earlier call left there, or zeros. Both are valid inputs, and no score depends on another row.
    """

    def __init__(self, network: Network, width: int, inline: bool, graphs: bool) -> None:
        self._network, self._inline = network, inline
        device, most = network.device, SIZES[-1]
        cuda = device.type == "cuda"

        # A tile's tensors lie side by side in one row of bytes, so the first T rows are all that a call needs.
        fields, end = [], 0
        for name, (kind, shape) in network.layout(width, inline).items():
            size = math.prod(shape) * kind.itemsize
            fields.append((name, kind, shape, slice(end, end + size)))
            end += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        self._host_in = torch.zeros(most, end, dtype=torch.uint8, pin_memory=cuda)
        self._device_in = self._host_in.to(device, copy=True)
        staged, self._inputs = (
            {name: rows[:, at].view(torch_type(kind)).view(most, *shape) for name, kind, shape, at in fields}
            for rows in (self._host_in, self._device_in)
        )
        self._staged = {name: tensor.numpy() for name, tensor in staged.items()}
        # Per tile, a row with the order of the scores, and then a row for each head.
        self._host_out = torch.zeros(most, 1 + network.heads, width, dtype=torch.float32, pin_memory=cuda)
        self._device_out = self._host_out.to(device, copy=True)

        self._lane = Lane() if cuda else None
        if self._lane and graphs:
            self._lane.capture(self.compute, SIZES)

    def close(self) -> None:
        if self._lane:
            self._lane.close()

    def compute(self, size: int) -> None:
        """What a graph holds: from the device's input buffer to its output buffer."""
        scores, order = self._network.rank({name: each[:size] for name, each in self._inputs.items()}, self._inline)
        self._device_out[:size, 0].copy_(order)
        self._device_out[:size, 1:].copy_(scores.transpose(1, 2))

    def __call__(self, tiles: list[Tensors]) -> list[tuple[Array, Array]]:
        """For each tile, its candidates' scores and their positions, best first."""
        count = len(tiles)
        self._staged["bids"][:count] = -1
        for name, buffer in self._staged.items():
            for at, tile in enumerate(tiles):
                buffer[at, : len(tile[name])] = tile[name]

        size = next(size for size in SIZES if size >= count)
        with torch.cuda.stream(self._lane.stream) if self._lane else nullcontext():
            self._device_in[:count].copy_(self._host_in[:count], non_blocking=True)
            if self._lane and self._lane.graphs:
                self._lane.graphs[size].replay()
            else:
                self.compute(size)
            self._host_out[:count].copy_(self._device_out[:count])  # it waits for the stream, without the GIL

        results = zip(self._host_out.numpy()[:count], (len(tile["bids"]) for tile in tiles), strict=True)
        heads = 1 if self._network.heads == 1 else slice(1, None)
        return [(rows[heads, :used].T.copy(), rows[0, :used].astype(np.intp)) for rows, used in results]
