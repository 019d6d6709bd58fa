"""Giving missing and unknown values a trained meaning, even where the training rows have none."""

import numpy as np
import torch

from coldrank.features.crosses import HALVES
from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch, to_torch

SHARE = 0.04


class Blur:
    """In a small share of each batch, one side loses some or all of its features, as a new user or item would."""

    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self._blank = to_torch(encoder.encode(encoder.blank(), 1), device)
        self._owners, self._keyed = {}, {}
        for half, bag in encoder.bags.items():
            self._owners[half] = torch.from_numpy(bag.owners).to(device)
            self._keyed[half] = torch.from_numpy(np.arange(len(bag.owners)) < bag.keyed_tokens.stop).to(device)

    def __call__(self, x: Batch, generator: torch.Generator) -> None:
        """Changes the first rows of `x`, which is shuffled, in place."""
        total = len(x["user_ids"])
        count = min(max(int(total * SHARE / 2), 1), total // 2)
        for at, half in enumerate(HALVES):
            rows, owners = slice(at * count, (at + 1) * count), self._owners[half]
            uniform = torch.rand(count, len(owners) + 1, generator=generator).to(owners.device)
            level, draws = uniform[:, :1], uniform[:, 1:]
            chance = draws[:, owners] / (1.25 * level + 1e-6)  # a fifth of these rows lose everything
            lost, unknown = chance < 1, (chance < 0.4) & self._keyed[half]
            ids, weights = x[f"{half}_ids"], x[f"{half}_weights"]
            ids[rows] = torch.where(lost, self._blank[f"{half}_ids"] + unknown, ids[rows])
            weights[rows] = torch.where(lost, self._blank[f"{half}_weights"], weights[rows])
            for name in (f"{half}_codes", f"{half}_keys", "pair_values"):
                if name in x:
                    x[name][rows] = torch.where(level > 0.5, self._blank[name], x[name][rows])
