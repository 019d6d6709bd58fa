"""Giving missing and unknown values a trained meaning, even where the training rows have none."""

import numpy as np
import torch

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch, to_torch

SHARE = 0.04


class FeatureDropout:
    """In a small share of each batch, one side loses some or all of its features, as a new user or item would."""

    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self._blank = to_torch(encoder.encode(encoder.blank(), 1), device)
        self._owners, self._keyed = {}, {}
        for entity, bag in encoder.bags.items():
            self._owners[entity] = torch.from_numpy(bag.owners).to(device)
            self._keyed[entity] = torch.from_numpy(np.arange(len(bag.owners)) < bag.keyed_tokens.stop).to(device)

    def __call__(self, x: Batch, generator: torch.Generator) -> None:
        """Changes the first rows of `x`, which is shuffled, in place."""
        total = len(x["user_ids"])
        count = min(max(int(total * SHARE / 2), 1), total // 2)
        for at, entity in enumerate(ENTITIES):
            rows, owners = slice(at * count, (at + 1) * count), self._owners[entity]
            uniform = torch.rand(count, len(owners) + 1, generator=generator).to(owners.device)
            level, draws = uniform[:, :1], uniform[:, 1:]
            chance = draws[:, owners] / (1.25 * level + 1e-6)  # a fifth of these rows lose everything
            lost, unknown = chance < 1, (chance < 0.4) & self._keyed[entity]
            ids, weights = x[f"{entity}_ids"], x[f"{entity}_weights"]
            ids[rows] = torch.where(lost, self._blank[f"{entity}_ids"] + unknown, ids[rows])
            weights[rows] = torch.where(lost, self._blank[f"{entity}_weights"], weights[rows])
            for name in (f"{entity}_codes", f"{entity}_keys", "pair_values"):
                if name in x:
                    x[name][rows] = torch.where(level > 0.5, self._blank[name], x[name][rows])
