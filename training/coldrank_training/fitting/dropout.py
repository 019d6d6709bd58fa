"""Giving missing and unknown values a trained meaning, even where the training rows have none."""

import numpy as np
import torch
from torch import Tensor

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch, to_torch
from coldrank_training.fitting.candidate_dropout import CandidateDropout

SHARE = 0.04


def new_item_shares(encoder: Encoder, valid: Batch) -> Tensor:
    """Per keyed token of the item: the share of the validation rows with a value that training never had.

    Where items are replaced quickly that is most of them, and a model that can read their counters must learn to.
    """
    bag = encoder.bags["item"]
    ids = valid["item_ids"][:, bag.keyed_tokens]
    return (ids == torch.from_numpy(bag.missing_rows + 1).to(ids.device)).float().mean(dim=0)


class FeatureDropout:
    """In a small share of each batch, one side loses some or all of its features, as a new user or item would.

    Timed features stay, since they are never missing. `new_item_shares` has, per keyed token of the item, a further
    share of the rows in which its value is unknown.
    """

    def __init__(self, encoder: Encoder, device: torch.device, new_item_shares: Tensor | None = None) -> None:
        self._new_item_shares, self._counted = new_item_shares, encoder.crosses.untimed_width
        self._blank = to_torch(encoder.encode(encoder.blank(), 1), device)
        self._candidates = CandidateDropout(encoder, device)
        self._owners, self._keyed, self._untimed = {}, {}, {}
        for entity, bag in encoder.bags.items():
            self._owners[entity] = torch.from_numpy(bag.owners).to(device)
            self._keyed[entity] = torch.from_numpy(np.arange(len(bag.owners)) < bag.keyed_tokens.stop).to(device)
            self._untimed[entity] = torch.ones(len(bag.owners), dtype=torch.bool, device=device)
            self._untimed[entity][bag.timed_tokens] = False

    def __call__(self, x: Batch, generator: torch.Generator) -> None:
        """Changes the first rows of `x`, which is shuffled, in place."""
        total = len(x["user_ids"])
        count = min(max(int(total * SHARE / 2), 1), total // 2)
        for turn, entity in enumerate(ENTITIES):
            rows, owners = slice(turn * count, (turn + 1) * count), self._owners[entity]
            uniform = torch.rand(count, len(owners) + 1, generator=generator).to(owners.device)
            level, draws = uniform[:, :1], uniform[:, 1:]
            chance = draws[:, owners] / (1.25 * level + 1e-6)  # a fifth of these rows lose everything
            lost, unknown = (chance < 1) & self._untimed[entity], (chance < 0.4) & self._keyed[entity]
            ids, weights = x[f"{entity}_ids"], x[f"{entity}_weights"]
            ids[rows] = torch.where(lost, self._blank[f"{entity}_ids"] + unknown, ids[rows])
            weights[rows] = torch.where(lost, self._blank[f"{entity}_weights"], weights[rows])
            everything = slice(None)
            crossed = {f"{entity}_codes": everything, f"{entity}_keys": everything, "pair_values": slice(self._counted)}
            for name in crossed.keys() & x.keys():
                at = rows, crossed[name]
                x[name][at] = torch.where(level > 0.5, self._blank[name][:, crossed[name]], x[name][at])
        self._candidates(x, generator)
        if "new_user" in x:
            x["new_user"][: count + 1] = 1
        if (shares := self._new_item_shares) is not None:
            ids, missing = x["item_ids"][:, : len(shares)], self._blank["item_ids"][:, : len(shares)]
            new = torch.rand(len(ids), 1, generator=generator).to(ids.device) < shares
            ids[:] = torch.where(new & (ids != missing), missing + 1, ids)
