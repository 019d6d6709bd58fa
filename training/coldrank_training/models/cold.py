"""COLD, and the plain DNN that it builds on."""

from torch import Tensor, nn

from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch
from coldrank_training.models.embeddings import Fields
from coldrank_training.models.layers import SplitLinear, by_head, dot, perceptron
from coldrank_training.models.network import Network


class Dnn(Network):
    """logit = MLP([user fields, item fields, cross fields]).

    The first layer is linear, so it splits exactly into a term per request, one per item and one per candidate.
    """

    def __init__(self, encoder: Encoder, fields: Fields | None = None) -> None:
        super().__init__(encoder)
        self.fields = fields or Fields(encoder, self.size, plain_numbers=True)
        self.first = SplitLinear(self.fields.sizes, self.hidden[0])
        self.rest = nn.Sequential(*perceptron(self.hidden), nn.Linear(self.hidden[-1], len(self.heads)))

    def user(self, x: Batch) -> Batch:
        return self.user_terms(self.fields.user(x))

    def item(self, x: Batch) -> Batch:
        return self.item_terms(self.fields.item(x))

    def pair(self, x: Batch) -> Tensor:
        return self.logits(x, self.fields.cross(x))

    def user_terms(self, fields: Tensor) -> Batch:
        return {"user_hidden": self.first.user(fields)}

    def item_terms(self, fields: Tensor) -> Batch:
        return {"item_hidden": self.first.item(fields)}

    def logits(self, x: Batch, cross: Tensor | None) -> Tensor:
        return by_head(self.rest(self.first.total(x["user_hidden"], x["item_hidden"], cross)))


class Cold(Dnn):
    """logit = MLP(linear_log([all fields])) + (A user fields) . (B item fields), after Wang et al. 2020.

    The dot product is ours. An MLP is slow to learn one, and it costs 2 D multiplications per candidate. Also unlike
    the paper, a number has bucket embeddings, and `linear_log` is skipped where no list is summed.

    Several labels share everything but the MLP's last layer and the matrix A.
    """

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder, Fields(encoder, encoder.spec.model.embedding_size, squash=True))
        self.user_factor = nn.Linear(self.fields.sizes[0], 2 * self.size * len(self.heads))
        self.item_factor = nn.Linear(self.fields.sizes[1], 2 * self.size)

    def user_terms(self, fields: Tensor) -> Batch:
        return super().user_terms(fields) | {"user_vector": self.user_factor(fields.flatten(1))}

    def item_terms(self, fields: Tensor) -> Batch:
        return super().item_terms(fields) | {"item_vector": self.item_factor(fields.flatten(1))}

    def logits(self, x: Batch, cross: Tensor | None) -> Tensor:
        return super().logits(x, cross) + dot(x["user_vector"], x["item_vector"])
