"""A bundle's three stages and its catalog on one device, as a function of tiles.

A tile is one user with a fixed number N of candidates. T tiles, from any requests, are scored in one call.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import STAGES
from coldrank.engines.torch.graph import Batch, Graph
from coldrank.tensors import SCORES


class Network:
    def __init__(self, bundle: Bundle, device: torch.device, half: bool) -> None:
        self.device, self._stages = device, bundle.card.stages
        self.heads = len(bundle.snapshot.encoder.heads)
        self._user, self._item, self._pair = (
            Graph(bundle.graph(stage), bundle.folder.path, device, half, bundle.tables(stage)) for stage in STAGES
        )
        tables = bundle.catalog() if bundle.snapshot.term_rows else {}
        self._catalog = {name: self._pair.place(table, self._pair.types[name]) for name, table in tables.items()}

    def layout(self, width: int, inline: bool) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The type and shape of all that a tile has to bring. With `inline` that includes its items' tensors."""
        known = {*self._user.outputs, *self._item.outputs, *(() if inline else self._catalog)}
        graphs = zip(STAGES, (self._user, self._item, self._pair), strict=True)
        return {
            name: (graph.types[name], (1 if role.side == "user" else width, *role.shape))
            for stage, graph in graphs
            for name, role in self._stages[stage].inputs.items()
            if name not in known and (inline or stage != "item")
        } | {"bids": (np.dtype(np.float64), (width,))}

    def rank(self, tiles: Batch, inline: bool) -> tuple[Tensor, Tensor]:
        """Predictions [T, N, heads], and each tile's positions [T, N] by falling score x bid, ties in order.

        A negative bid marks padding, which comes last whatever it scored.
        """

        def score(tile: Batch) -> Tensor:
            return self._pair(tile | self._user(tile) | (self._item(tile) if inline else self._catalog))[SCORES]

        bids = tiles["bids"]
        if len(bids) == 1:  # vmap would split each fused product and bias into two kernels
            scores = score({name: tensor[0] for name, tensor in tiles.items()})[None]
        else:
            scores = torch.vmap(score)(tiles)
        scores = scores.view(*bids.shape, self.heads)
        worth = (scores[:, :, 0] * bids).masked_fill_(bids < 0, -1)
        return scores, worth.argsort(dim=1, descending=True, stable=True)
