"""LR, FM, DeepFM and SeDeepFM."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch
from coldrank_training.models.embeddings import Fields
from coldrank_training.models.layers import SplitLinear, by_head, perceptron
from coldrank_training.models.network import Network


def moments(fields: Tensor) -> Tensor:
    """[rows, F, D] -> [rows, 2 D]: the sum over fields, and the sum of squares. Those of separate groups add up."""
    return torch.cat([fields.sum(dim=1), (fields * fields).sum(dim=1)], dim=1)


def second_order(summed: Tensor) -> Tensor:
    """`moments` -> [rows, D]: 0.5 ((sum v)^2 - sum v^2), which is the sum of v_i * v_j over all pairs of fields."""
    size = summed.shape[1] // 2
    return 0.5 * (summed[:, :size] * summed[:, :size] - summed[:, size:])


def side_by_side(user: Tensor, item: Tensor, cross: Tensor | None) -> Tensor:
    """The groups' fields as one [N, F, D]. Padding and adding broadcasts the user with no shape arithmetic."""
    rest = item if cross is None else torch.cat([item, cross], dim=1)
    return functional.pad(user, (0, 0, 0, rest.shape[1])) + functional.pad(rest, (0, 0, user.shape[1], 0))


class Lr(Network):
    """logit = b + the sum of one weight per field."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.weights = Fields(encoder, len(self.heads), plain_numbers=True)
        self.bias = nn.Parameter(torch.zeros(len(self.heads)))

    def user(self, x: Batch) -> Batch:
        return {"user_linear": self.weights.user(x).sum(dim=1) + self.bias}

    def item(self, x: Batch) -> Batch:
        return {"item_linear": self.weights.item(x).sum(dim=1)}

    def pair(self, x: Batch) -> Tensor:
        linear, cross = x["user_linear"] + x["item_linear"], self.weights.cross(x)
        return by_head(linear if cross is None else linear + cross.sum(dim=1))


class Fm(Lr):
    """LR, plus the dot product of every pair of fields (Rendle 2010). Several labels each weigh the product's axes."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.fields = Fields(encoder, self.size, plain_numbers=True)
        self.axes = nn.Parameter(torch.ones(self.size, len(self.heads))) if len(self.heads) > 1 else None

    def user(self, x: Batch) -> Batch:
        return super().user(x) | {"user_moments": moments(self.fields.user(x))}

    def item(self, x: Batch) -> Batch:
        return super().item(x) | {"item_moments": moments(self.fields.item(x))}

    def pair(self, x: Batch) -> Tensor:
        products = _interactions(x, self.fields.cross(x))
        return super().pair(x) + (products.sum(dim=1) if self.axes is None else products @ self.axes)


def _interactions(x: Batch, cross: Tensor | None) -> Tensor:
    summed = x["user_moments"] + x["item_moments"]
    return second_order(summed if cross is None else summed + moments(cross))


class DeepFm(Network):
    """logit = w . [first-order weights (F), second-order term (D), MLP output] + b, after Guo et al. 2017.

    This is the vector form: the second-order term is summed over fields only, and one projection weighs all.
    The projection is linear, so it is held in pieces, and the stages apply their own share of it.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.weights = Fields(encoder, 1, plain_numbers=True)
        self.fields = Fields(encoder, self.size, plain_numbers=True)
        self.first = SplitLinear(self.fields.sizes, self.hidden[0])
        self.rest = perceptron(self.hidden)
        self.first_order = SplitLinear(self.weights.sizes, len(self.heads))
        self.projection = nn.Linear(self.size + self.hidden[-1], len(self.heads), bias=False)
        for weight in self.first_order.weights:
            nn.init.ones_(weight)

    def user(self, x: Batch) -> Batch:
        fields, linear = self.fields.user(x), self.first_order.user(self.weights.user(x))
        return {"user_linear": linear, "user_moments": moments(fields), "user_hidden": self.first.user(fields)}

    def item(self, x: Batch) -> Batch:
        fields, linear = self.fields.item(x), self.first_order.item(self.weights.item(x))
        return {"item_linear": linear, "item_moments": moments(fields), "item_hidden": self.first.item(fields)}

    def pair(self, x: Batch) -> Tensor:
        cross = self.fields.cross(x)
        deep = self.rest(self.first.total(x["user_hidden"], x["item_hidden"], cross))
        linear = self.first_order.total(x["user_linear"], x["item_linear"], self.weights.cross(x))
        return by_head(linear + self.projection(torch.cat([_interactions(x, cross), deep], dim=1)))


class SeDeepFm(Network):
    """DeepFM over re-weighted fields, after Zhou 2020.

    a = 2 sigmoid(W2 relu(W1 mean_D(v))), v' = a v, and logit = MLP([a x first-order weights, FM(v'), DNN(v')]).
    The 2 is ours: it starts every weight near 1. Each weight reads every field, so little of it can be cached.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.fields = Fields(encoder, self.size + 1, plain_numbers=True)  # the last axis is the first-order weight
        count = sum(self.fields.counts)
        squeezed, last = max(count // 3, 4), self.hidden[-1]
        self.excite = nn.Sequential(nn.Linear(count, squeezed), nn.ReLU(), nn.Linear(squeezed, count), nn.Sigmoid())
        self.deep = nn.Sequential(nn.Linear(count * self.size, self.hidden[0]), *perceptron(self.hidden))
        self.head = nn.Sequential(
            nn.Linear(count + self.size + last, last), nn.ReLU(), nn.Linear(last, len(self.heads))
        )

    def user(self, x: Batch) -> Batch:
        return {"user_fields": self.fields.user(x)}

    def item(self, x: Batch) -> Batch:
        return {"item_fields": self.fields.item(x)}

    def pair(self, x: Batch) -> Tensor:
        both = side_by_side(x["user_fields"], x["item_fields"], self.fields.cross(x))
        both = both * (2 * self.excite(both[:, :, :-1].mean(dim=2)))[:, :, None]
        fields, first_order = both[:, :, :-1], both[:, :, -1]
        parts = [first_order, second_order(moments(fields)), self.deep(fields.flatten(1))]
        return by_head(self.head(torch.cat(parts, dim=1)))
