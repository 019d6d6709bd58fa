"""What a fit minimises."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from coldrank_export.staged import Batch
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.encoded import EncodedDataset, rows_of
from coldrank_training.fitting.stream import Step
from coldrank_training.models import Network

_WITHIN_REQUESTS = 0.7  # the share of the loss that compares a request's rows, where there are requests


class Objective(Protocol):
    def __call__(self, model: Network, step: Step) -> Tensor:
        """The loss of one step."""


@dataclass(frozen=True)
class Loss:
    """The sum over a model's heads of the mean loss on some rows, which come with their `targets_of`.

    A label that comes after another is learned on all impressions, as the product of the two heads (ESMM, Ma et al.
    2018). A position adds a learned term to each logit, which serving leaves out (after PAL, Guo et al. 2019, which
    multiplies probabilities). A candidate that was not shown has the ranker's score as its only target.
    """

    negative_rate: float = 1.0  # the share of the main label's negatives that the rows kept
    shift: float = 0.0  # of the main head's calibrated logit
    ranker_share: float = 0.0  # of a shown row's target, which is the ranker's score and not the label

    @classmethod
    def from_scratch(cls, data: EncodedDataset, ranker_share: float = 0.0) -> "Loss":
        """For a new model, whose logits then start near where they end. Calibration puts the shift back."""
        rate = data.spec.data.negative_rate
        return cls(rate, math.log(rate) - data.train.mean_offset, ranker_share)

    def __call__(self, model: Network, logits: Tensor, x: Batch) -> Tensor:
        """`logits` are the model's own, before calibration."""
        labels, logits = x["label"], model.calibrated(logits).view(len(logits), -1)
        clicks, observed = labels[:, 0], None
        if "teacher" in x:
            share = (1 - x["shown"] * (1 - self.ranker_share)) * ~x["teacher"].isnan()
            clicks, observed = clicks.lerp(x["teacher"][:, 0].nan_to_num(), share[:, 0]), 1 - share
        terms = torch.zeros(()) if model.position is None else model.position.index_select(0, x["position"][:, 0])
        main = (logits + (terms if observed is None else terms * observed))[:, 0] + self.shift
        loss = loss_of(main - math.log(self.negative_rate), clicks, x)
        if len(model.heads) == 1:
            return loss
        # The other heads weigh a kept negative of the main label for those that were dropped.
        weights = (labels[:, 0] + (1 - labels[:, 0]) / self.negative_rate) * (x["shown"][:, 0] if "shown" in x else 1)
        weights = weights / weights.mean().clamp(min=1)
        totals = impression_logits(model, logits + terms + self.shift * (torch.arange(len(model.heads)) == 0).to(main))
        for at, head in enumerate(model.heads[1:], 1):
            loss = loss + head.scale.weight * loss_of(totals[:, at], labels[:, at], x, weights)
        return loss


def impression_logits(model: Network, logits: Tensor) -> Tensor:
    """[n, heads]: the logit of each head's share per impression, from the calibrated logits of the heads."""
    totals = list(logits.unbind(dim=1))
    for at, head in enumerate(model.heads):
        if head.after is not None:  # the odds of a product: 1 / odds = e^-a + e^-b + e^-(a + b)
            own, before = totals[at], totals[head.after]
            totals[at] = -torch.stack([-own, -before, -own - before]).logsumexp(dim=0)
    return torch.stack(totals, dim=1)


class LabelLoss:
    """`Loss` on the training rows of a new model."""

    def __init__(self, data: EncodedDataset, ranker_share: float = 0) -> None:
        self._dropout = FeatureDropout(data.encoder, data.device, data.new_item_shares)
        self._loss = Loss.from_scratch(data, ranker_share)

    def __call__(self, model: Network, step: Step) -> Tensor:
        x = step.window.take(step.rows)
        self._dropout(x, step.generator)
        return self._loss(model, logits_by_request(model, x), x)


def logits_by_request(model: Network, x: Batch) -> Tensor:
    """The model's logits. The user stage runs once for the rows that share their user."""
    if "new_user" not in x:
        logits: Tensor = model(x)
        return logits.float()
    firsts = x["new_user"][:, 0]
    users = model.user(rows_of({name: x[name] for name in ("user_ids", "user_weights")}, firsts.nonzero()[:, 0]))
    return model.pair(x | rows_of(users, firsts.cumsum(0) - 1) | model.item(x)).float()


def loss_of(logits: Tensor, targets: Tensor, x: Batch, weights: Tensor | None = None) -> Tensor:
    """The mean logloss, corrected for drawn negatives. Rows of one request are also compared with each other."""
    if "offset" in x:
        logits = logits + x["offset"][:, 0]
    loss = functional.binary_cross_entropy_with_logits(logits, targets, weights)
    if "new_request" not in x:
        return loss
    requests = x["new_request"][:, 0].cumsum(0) - 1
    return loss.lerp(loss_within_requests(logits, targets, requests, weights), _WITHIN_REQUESTS)


def loss_within_requests(logits: Tensor, targets: Tensor, requests: Tensor, weights: Tensor | None = None) -> Tensor:
    """The softmax loss of each positive against its request's negatives, over the number of rows.

    `requests` numbers them from 0, and below the number of rows. No shift of a request's logits changes this loss.
    """
    positive, negative = (targets, 1 - targets) if weights is None else (targets * weights, (1 - targets) * weights)
    odds = logits.clamp(-30, 30).exp() * negative
    negatives = torch.zeros_like(odds).index_add_(0, requests, odds).index_select(0, requests)
    return (positive * functional.softplus((negatives + 1e-20).log() - logits)).mean()
