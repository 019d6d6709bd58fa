"""What export needs of a model."""

import torch
from torch import Tensor, nn

from coldrank.features.encoder import Tensors

Batch = dict[str, Tensor]


def to_torch(tensors: Tensors, device: torch.device | str = "cpu") -> Batch:
    return {name: torch.from_numpy(array).to(device) for name, array in tensors.items()}


class Staged(nn.Module):
    """A network in three stages that exchange named tensors.

    Throughout, B counts users and N candidates. In training B = N, row by row; in serving B = 1 and is broadcast.
    """

    calibration: Tensor

    def __init__(self) -> None:
        super().__init__()
        # A scale and a shift of the logit. The shift includes the correction for sampled negatives.
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def user(self, x: Batch) -> Batch:
        """Tensors [B, ...] from the encoder's. Runs once per request."""
        raise NotImplementedError

    def item(self, x: Batch) -> Batch:
        """Tensors [N, ...] from the encoder's. Runs once per item, ahead of time."""
        raise NotImplementedError

    def pair(self, x: Batch) -> Tensor:
        """Logits [N], before calibration, from the tensors of the encoder and of the other two stages."""
        raise NotImplementedError

    def forward(self, x: Batch) -> Tensor:
        return self.pair(x | self.user(x) | self.item(x))

    def probabilities(self, x: Batch) -> Tensor:
        return torch.sigmoid(self(x).float() * self.calibration[0] + self.calibration[1])
