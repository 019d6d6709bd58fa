"""What a fit minimises."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.stream import Step
from coldrank_training.models import Network


class Objective(Protocol):
    def __call__(self, model: Network, step: Step) -> Tensor:
        """The loss of one step."""


class LabelLoss:
    """Logloss on the training rows. A share of each target may come from `train.teacher_column`, not the label."""

    def __init__(self, data: EncodedDataset, ranker_share: float = 0) -> None:
        self._dropout, self._share = FeatureDropout(data.encoder, data.device), ranker_share
        self._sampling = math.log(data.spec.data.negative_rate)

    def __call__(self, model: Network, step: Step) -> Tensor:
        x = step.window.take(step.rows)
        targets = x["label"]
        if self._share:
            targets = targets.lerp(torch.sigmoid(x["teacher"].logit() - self._sampling), self._share)
        self._dropout(x, step.generator)
        return functional.binary_cross_entropy_with_logits(model(x).float(), targets[:, 0])
