"""What a fit minimises."""

import math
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


class LabelLoss:
    """Logloss on the training rows. A share of each target may come from `train.teacher_column`, not the label."""

    def __init__(self, data: EncodedDataset, ranker_share: float = 0) -> None:
        self._dropout, self._share = FeatureDropout(data.encoder, data.device, data.new_item_shares), ranker_share
        self._sampling, self._mean_offset = math.log(data.spec.data.negative_rate), data.train.mean_offset

    def __call__(self, model: Network, step: Step) -> Tensor:
        x = step.window.take(step.rows)
        targets = x["label"]
        if self._share:
            targets = targets.lerp(torch.sigmoid(x["teacher"].logit() - self._sampling), self._share)
        self._dropout(x, step.generator)
        # Less the mean offset, logits start near where they end. Calibration puts it back.
        return loss_of(logits_by_request(model, x) - self._mean_offset, targets[:, 0], x)


def logits_by_request(model: Network, x: Batch) -> Tensor:
    """The model's logits. The user stage runs once for the rows that share their user."""
    if "new_user" not in x:
        logits: Tensor = model(x)
        return logits.float()
    firsts = x["new_user"][:, 0]
    users = model.user(rows_of({name: x[name] for name in ("user_ids", "user_weights")}, firsts.nonzero()[:, 0]))
    return model.pair(x | rows_of(users, firsts.cumsum(0) - 1) | model.item(x)).float()


def loss_of(logits: Tensor, targets: Tensor, x: Batch) -> Tensor:
    """The mean logloss, corrected for any sampling. Rows of one request are also compared with each other."""
    if "offset" in x:
        logits = logits + x["offset"][:, 0]
    loss = functional.binary_cross_entropy_with_logits(logits, targets)
    if "new_request" not in x:
        return loss
    return loss.lerp(loss_within_requests(logits, targets, x["new_request"][:, 0].cumsum(0) - 1), _WITHIN_REQUESTS)


def loss_within_requests(logits: Tensor, targets: Tensor, requests: Tensor) -> Tensor:
    """The softmax loss of each positive against its request's negatives, over the number of rows.

    `requests` numbers them from 0, and below the number of rows. No shift of a request's logits changes this loss.
    """
    odds = logits.clamp(-30, 30).exp() * (1 - targets)
    negatives = torch.zeros_like(odds).index_add_(0, requests, odds).index_select(0, requests)
    return (targets * functional.softplus((negatives + 1e-20).log() - logits)).mean()
