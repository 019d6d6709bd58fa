"""Small pieces that the models share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _linear_log(x: Tensor, magnitude: Tensor) -> Tensor:
    inner = x.clamp(-1, 1)
    return inner + inner * magnitude.log()


class _LinearLog(torch.autograd.Function):
    """The slope is 1 / max(|x|, 1), which autograd would take a dozen passes to find."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.magnitude = x.abs().clamp_(min=1)
        return _linear_log(x, ctx.magnitude)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients[0] / ctx.magnitude


def linear_log(x: Tensor) -> Tensor:
    """x on [-1, 1] and sign(x) (ln|x| + 1) outside, which keeps pooled sums inside fp16's range."""
    if x.is_cpu and not torch.compiler.is_exporting():
        low, high = x.detach().aminmax()
        return x if low >= -1 and high <= 1 else _LinearLog.apply(x)  # type: ignore[no-untyped-call]
    return _linear_log(x, x.abs().clamp(min=1))


def by_head(logits: Tensor) -> Tensor:
    """[N, heads] as a model returns it, which for one head is [N]."""
    return logits.flatten() if logits.shape[1] == 1 else logits


def dot(user: Tensor, item: Tensor) -> Tensor:
    """[B, heads x D] and [N, D] -> [N] or [N, heads]: the user has a vector per head, and the item one for all.

    For one user, each is a single matrix product.
    """
    size = item.shape[1]
    if user.shape[1] > size:
        return torch.cat([dot(user[:, at : at + size], item)[:, None] for at in range(0, user.shape[1], size)], dim=1)
    return (item @ user.T).flatten() if user.shape[0] == 1 else (item * user).sum(dim=1)


def perceptron(widths: Sequence[int]) -> nn.Sequential:
    """A ReLU, then a linear layer and a ReLU per further width. Its input is a layer of `widths[0]` before its ReLU."""
    layers: list[nn.Module] = [nn.ReLU()]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers)


class SplitLinear(nn.Module):
    """One linear layer over user, item and cross fields laid side by side, applied to each part alone.

    The three results add up to the whole layer's. The bias goes with the user's part.
    """

    def __init__(self, sizes: Sequence[int], width: int) -> None:
        super().__init__()
        whole = nn.Linear(sum(sizes), width)
        self.weights = nn.ParameterList(part.clone() for part in torch.split(whole.weight.detach(), list(sizes), 1))
        self.bias = whole.bias

    def user(self, fields: Tensor) -> Tensor:
        return functional.linear(fields.flatten(1), self.weights[0], self.bias)

    def item(self, fields: Tensor) -> Tensor:
        return functional.linear(fields.flatten(1), self.weights[1])

    def total(self, user: Tensor, item: Tensor, cross: Tensor | None) -> Tensor:
        """The layer's output [N, width], from the two cached parts and the cross fields."""
        return user + (item if cross is None else torch.addmm(item, cross.flatten(1), self.weights[2].T))
