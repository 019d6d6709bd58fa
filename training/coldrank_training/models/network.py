"""The base of every trainable model."""

from typing import ClassVar, Self

import torch
from torch import nn

from coldrank.features.encoder import Encoder
from coldrank.features.values import Columns
from coldrank_export.staged import Staged
from coldrank_training.models.embeddings import Pooled

POSITIONS = 64  # buckets of `data.position`


class Network(Staged):
    reads_crosses: ClassVar[bool] = True

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.heads)
        self.size, self.hidden = encoder.spec.model.embedding_size, encoder.spec.model.hidden
        self.position: nn.Parameter | None = None  # per bucket and head, a term of the logit that only training adds
        if encoder.spec.data.position:
            effects = torch.tensor(encoder.statistics.positions or [0.0] * POSITIONS).view(POSITIONS, -1)
            self.position = nn.Parameter(effects.expand(-1, len(self.heads)).clone())

    def pooled(self) -> list[Pooled]:
        """The owners of the embedding tables, which the L2 penalty applies to."""
        return [module for module in self.modules() if isinstance(module, Pooled)]

    def arrays(self) -> Columns:
        return {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}

    def restored(self, arrays: Columns) -> Self:
        """The inverse of `arrays`."""
        self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return self
