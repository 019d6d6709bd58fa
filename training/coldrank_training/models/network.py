"""The base of every trainable model."""

from typing import ClassVar

from torch import nn

from coldrank.features.encoder import Encoder
from coldrank_export.staged import Staged
from coldrank_training.models.embeddings import Pooled


class Network(Staged):
    reads_crosses: ClassVar[bool] = True

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.size, self.hidden = encoder.spec.model.embedding_size, encoder.spec.model.hidden

    def tables(self) -> list[nn.Parameter]:
        """The embedding tables, which the L2 penalty applies to."""
        return [module.table for module in self.modules() if isinstance(module, Pooled)]
