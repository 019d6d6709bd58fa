"""What export needs of a model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coldrank.features.encoder import Tensors
from coldrank.heads import Head

Batch = dict[str, Tensor]


def to_torch(tensors: Tensors, device: torch.device | str = "cpu") -> Batch:
    return {name: torch.from_numpy(array).to(device) for name, array in tensors.items()}


class Staged(nn.Module):
    """A network in three stages that exchange named tensors.

    Throughout, B counts users and N candidates. In training B = N, row by row; in serving B = 1 and is broadcast.
    Logits and predictions are [N] with one head, and [N, heads] with several.
    """

    calibration: Tensor

    def __init__(self, heads: Sequence[Head] = (Head(""),)) -> None:
        super().__init__()
        self.heads = tuple(heads)
        # A scale and a shift of each logit. The shift includes the correction for sampled negatives.
        shifts = torch.tensor([head.scale.share for head in heads]).logit()
        self.register_buffer("calibration", torch.stack([torch.ones_like(shifts), shifts]).squeeze(dim=1))

    def user(self, x: Batch) -> Batch:
        """Tensors [B, ...] from the encoder's. Runs once per request."""
        raise NotImplementedError

    def item(self, x: Batch) -> Batch:
        """Tensors [N, ...] from the encoder's. Runs once per item, ahead of time."""
        raise NotImplementedError

    def pair(self, x: Batch) -> Tensor:
        """Logits, before calibration, from the tensors of the encoder and of the other two stages."""
        raise NotImplementedError

    def forward(self, x: Batch) -> Tensor:
        return self.pair(x | self.user(x) | self.item(x))

    def calibrated(self, logits: Tensor) -> Tensor:
        return logits.float() * self.calibration[0] + self.calibration[1]

    def predictions(self, calibrated: Tensor) -> Tensor:
        """From calibrated logits: per impression, and in each label's own unit."""
        shares = torch.sigmoid(calibrated)
        if all(head.after is None and (head.scale.low, head.scale.span) == (0, 1) for head in self.heads):
            return shares
        columns = list[Tensor]()
        for at, head in enumerate(self.heads):
            column, low, span = shares[:, at : at + 1], head.scale.low, head.scale.span
            column = column if span == 1 else column * span
            column = column if low == 0 else column + low
            columns.append(column if head.after is None else column * columns[head.after])
        return torch.cat(columns, dim=1)

    def probabilities(self, x: Batch) -> Tensor:
        """What a server answers."""
        return self.predictions(self.calibrated(self(x)))
