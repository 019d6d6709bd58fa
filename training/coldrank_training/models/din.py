"""DIN, the heavy ranker."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldrank.errors import SpecError
from coldrank.features.encoder import Encoder
from coldrank.spec import History
from coldrank_export.staged import Batch
from coldrank_training.models.cold import Cold

_ATTENTION_WIDTH = 32


def behaviours(encoder: Encoder) -> dict[str, str]:
    """The histories that DIN can attend over, each with the item feature whose values it holds."""
    features = encoder.features
    return {name: f.history for name, f in features.items() if isinstance(f, History) and f.history in features}


class _Attention(nn.Module):
    """One history, weighed by each entry's relevance to the candidate. Its entries use the item's own embeddings."""

    tokens: Tensor
    item_rows: Tensor

    def __init__(self, encoder: Encoder, history: str, source: str, size: int) -> None:
        super().__init__()
        user, item = encoder.bags["user"], encoder.bags["item"]
        self.field = item.names.index(source)
        tokens = np.flatnonzero(user.owners == user.names.index(history))
        self.register_buffer("tokens", torch.from_numpy(tokens), persistent=False)
        self._history, self._source = history, source
        self.register_buffer("item_rows", self.rows_for(encoder), persistent=False)
        self.entry, self.target, self.product = (nn.Linear(size, _ATTENTION_WIDTH) for _ in range(3))
        self.weight = nn.Linear(_ATTENTION_WIDTH, 1)

    def rows_for(self, encoder: Encoder) -> Tensor:
        return torch.from_numpy(encoder.bags["user"].rows_in(self._history, encoder.bags["item"], self._source))

    def forward(self, entries: Tensor, weights: Tensor, target: Tensor) -> Tensor:
        """entries [B, L, D], weights [B, L], target [N, 1, D] -> [N, 2 D]."""
        hidden = (self.entry(entries) + self.target(target) + self.product(entries * target)).relu()
        interest = ((1 + self.weight(hidden)) * weights[:, :, None] * entries).sum(dim=1)
        return torch.cat([interest, interest * target.flatten(1)], dim=1)


class Din(Cold):
    """COLD's network, plus each history pooled by attention to the candidate, after Zhou et al. 2018.

    As in the paper the weights are not normalised. Unlike it, the activation is ReLU and not Dice, and the network also
    reads the product of the pooled interest and the candidate.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        found = behaviours(encoder)
        if not found:
            raise SpecError("din needs a `history` of an item feature under features.user, such as {history: item_id}")
        self.attentions = nn.ModuleList(_Attention(encoder, *pair, self.size) for pair in found.items())
        self.interests = nn.Linear(2 * self.size * len(found), self.hidden[0], bias=False)

    def _each(self) -> list[tuple[int, _Attention]]:
        return [(at, each) for at, each in enumerate(self.attentions) if isinstance(each, _Attention)]

    def follow(self, encoder: Encoder) -> None:
        """Take up the values that the vocabularies have gained."""
        for _, attention in self._each():
            attention.item_rows = attention.rows_for(encoder)

    def user(self, x: Batch) -> Batch:
        outputs, items = super().user(x), self.fields.items.pooled
        for at, attention in self._each():
            rows = functional.embedding(x["user_ids"].index_select(1, attention.tokens), attention.item_rows[:, None])
            outputs[f"user_entries{at}"] = functional.embedding(rows[:, :, 0], items.table, sparse=items.sparse)
            outputs[f"user_presence{at}"] = x["user_weights"].index_select(1, attention.tokens)
        return outputs

    def item(self, x: Batch) -> Batch:
        fields = self.fields.item(x)
        targets = {f"item_target{at}": fields[:, each.field : each.field + 1] for at, each in self._each()}
        return self.item_terms(fields) | targets

    def pair(self, x: Batch) -> Tensor:
        pooled = [
            each(x[f"user_entries{at}"], x[f"user_presence{at}"], x[f"item_target{at}"]) for at, each in self._each()
        ]
        return super().pair(x | {"item_hidden": x["item_hidden"] + self.interests(torch.cat(pooled, dim=1))})
