"""The usual pre-ranker, and the baseline that COLD has to beat."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch
from coldrank_training.models.embeddings import Fields
from coldrank_training.models.layers import dot, perceptron
from coldrank_training.models.network import Network

_TIMED_HIDDEN, _TIMED_WIDTH = 64, 64


class TwoTower(Network):
    """logit = MLP(user fields) . MLP(item fields) + a user bias + an item bias.

    It gets COLD's embeddings, `linear_log` and widths, and every feature but those that read both sides. Each tower has
    a linear shortcut, so that matrix factorisation is a special case. The biases ride in the vectors' first two places.

    The item's timed features change too often to be cached, so they have a small tower of their own, which runs in the
    pair stage and reads nothing of the user. Its output lengthens the item's vector. With several labels, the user has
    a vector for each.
    """

    reads_crosses = False

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.fields = Fields(encoder, self.size, squash=True)
        sizes, heads = self.fields.sizes[:2], len(self.heads)
        self.user_tower, self.item_tower = _Tower(sizes[0], self.hidden, 0, heads), _Tower(sizes[1], self.hidden, 1, 1)
        # An encoder that was made for another model has crosses too, which a two-tower does not read.
        self._timed = [at for at, name in enumerate(encoder.crosses.names) if encoder.spec.side(name) == "item"]
        self.timed_tower = _TimedTower([*sizes, len(self._timed) * self.size], heads) if self._timed else None

    def user(self, x: Batch) -> Batch:
        fields = self.fields.user(x)
        timed = {"user_timed": self.timed_tower.user(fields.flatten(1))} if self.timed_tower else {}
        return {"user_vector": self.user_tower(fields)} | timed

    def item(self, x: Batch) -> Batch:
        fields = self.fields.item(x)
        timed = {"item_timed": self.timed_tower.item(fields.flatten(1))} if self.timed_tower else {}
        return {"item_vector": self.item_tower(fields)} | timed

    def pair(self, x: Batch) -> Tensor:
        logits = dot(x["user_vector"], x["item_vector"])
        if self.timed_tower is None or (timed := self.fields.cross(x)) is None:
            return logits
        if len(self._timed) < self.fields.counts[2]:
            timed = timed[:, self._timed]
        return logits + dot(x["user_timed"], self.timed_tower(x["item_timed"], timed))


class _TimedTower(nn.Module):
    def __init__(self, sizes: Sequence[int], heads: int) -> None:
        super().__init__()
        self.user = nn.Sequential(
            nn.Linear(sizes[0], _TIMED_HIDDEN), nn.ReLU(), nn.Linear(_TIMED_HIDDEN, _TIMED_WIDTH * heads)
        )
        self.item, self.timed = nn.Linear(sizes[1], _TIMED_HIDDEN), nn.Linear(sizes[2], _TIMED_HIDDEN, bias=False)
        self.rest = perceptron([_TIMED_HIDDEN, _TIMED_WIDTH])

    def forward(self, cached: Tensor, timed: Tensor) -> Tensor:
        vector: Tensor = self.rest(cached + self.timed(timed.flatten(1)))
        return vector


class _Tower(nn.Module):
    def __init__(self, inputs: int, hidden: tuple[int, ...], constant_at: int, heads: int) -> None:
        super().__init__()
        inner, width = hidden[:-1] or hidden, max(hidden[-1], 2)
        self.deep = nn.Sequential(nn.Linear(inputs, inner[0]), *perceptron(inner), nn.Linear(inner[-1], width * heads))
        self.shortcut = nn.Linear(inputs, width * heads)
        with torch.no_grad():
            self.shortcut.bias[constant_at::width] = 1

    def forward(self, fields: Tensor) -> Tensor:
        vector: Tensor = self.deep(fields.flatten(1)) + self.shortcut(fields.flatten(1))
        return vector
