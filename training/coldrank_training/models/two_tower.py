"""The usual pre-ranker, and the baseline that COLD has to beat."""

import torch
from torch import Tensor, nn

from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch
from coldrank_training.models.embeddings import Fields
from coldrank_training.models.layers import dot, perceptron
from coldrank_training.models.network import Network


class TwoTower(Network):
    """logit = MLP(user fields) . MLP(item fields) + a user bias + an item bias.

    It gets COLD's embeddings, `linear_log` and widths, and every feature but those that read both sides. Each tower has
    a linear shortcut, so that matrix factorisation is a special case. The biases ride in the vectors' first two places.
    """

    reads_crosses = False

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.fields = Fields(encoder, self.size, squash=True)
        self.user_tower, self.item_tower = (_Tower(self.fields.sizes[at], self.hidden, at) for at in (0, 1))

    def user(self, x: Batch) -> Batch:
        return {"user_vector": self.user_tower(self.fields.user(x))}

    def item(self, x: Batch) -> Batch:
        return {"item_vector": self.item_tower(self.fields.item(x))}

    def pair(self, x: Batch) -> Tensor:
        return dot(x["user_vector"], x["item_vector"])


class _Tower(nn.Module):
    def __init__(self, inputs: int, hidden: tuple[int, ...], constant_at: int) -> None:
        super().__init__()
        inner, width = hidden[:-1] or hidden, max(hidden[-1], 2)
        self.deep = nn.Sequential(nn.Linear(inputs, inner[0]), *perceptron(inner), nn.Linear(inner[-1], width))
        self.shortcut = nn.Linear(inputs, width)
        with torch.no_grad():
            self.shortcut.bias[constant_at] = 1

    def forward(self, fields: Tensor) -> Tensor:
        vector: Tensor = self.deep(fields.flatten(1)) + self.shortcut(fields.flatten(1))
        return vector
