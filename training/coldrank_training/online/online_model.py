"""A network that goes on learning, with its optimizer and the running average of its weights that is published.

A step costs the same however large the embedding tables are, since it touches only the rows that its batch reads.
"""

import copy

import numpy as np
import torch
from torch import Tensor

from coldrank.bundle.delta import Patch
from coldrank.events.batch import Events
from coldrank.features.encoder import Encoder
from coldrank.features.extended import keys_at
from coldrank.features.hashing import salt, unmix
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import Array, Columns
from coldrank.heads import empty_scores
from coldrank_export.staged import Batch, to_torch
from coldrank_training.checkpoint import Parts
from coldrank_training.fitting.dropout import FeatureDropout
from coldrank_training.fitting.loop import TrainingLoop, flushing_denormals
from coldrank_training.fitting.optimizer import TableSettings, without_momentum
from coldrank_training.models import MODELS, Network
from coldrank_training.online.admission import (
    Admitted,
    follow_vocabularies,
    lookups,
    new_rows,
    outgrows_slots,
    table_sides,
    with_joined_vocabularies,
)
from coldrank_training.online.ownership import OwnerNotes, owners_in, personal_embeddings
from coldrank_training.online.steps import batches, loss_of_step
from coldrank_training.online.tables import GrowingTable, at_rows, table_of
from coldrank_training.run import Run

PARTS = ("weights", "average", "optimizer", "waiting", "owners")  # of a model's state
CHANGED_PARTS = ("weights", "average", "optimizer", "waiting", "new_owners", "rows")  # and of its changes
_AVERAGE_STEPS = 10
# A user's embedding must move slowly: if each click lifted all that user's later scores, they would rank worse against
# the earlier ones. That is not so for the context's embeddings, which lie in the same table. Pairs are frequent by
# admission, so they can follow a shift quickly. The large epsilon keeps a rarely seen embedding from leaping at each of
# its events. There is no weight decay: in one pass, it would wear away every id that is not in today's traffic.
_FACTORS, _CONTEXT_FACTOR = {"user": 0.3, "item": 7, "pair": 70}, 7.0
_TABLES = {side: TableSettings(factor, epsilon=1e-3, always_sparse=True) for side, factor in _FACTORS.items()}


class OnlineModel:
    """`state` has the `PARTS`, as plain arrays. The model keeps track of what changes from then on, or from the last
    `rebase`, so that this can be saved and published alone.

    While it `is_frozen`, the average keeps the weights that the item stage shares between items as they were. So no
    item's terms change but through the embedding of its own id. The model itself goes on learning all of them.
    """

    def __init__(self, kind: str, encoder: Encoder, state: Parts, learning_rate: float) -> None:
        self.kind, self._learning_rate, self.is_frozen = kind, learning_rate, False
        self._admitted = Admitted.of(encoder, state["waiting"])
        self._owners = OwnerNotes(state.get("owners", {}), state.get("new_owners", {}))
        self._build(state)

    @classmethod
    def of(cls, run: Run, learning_rate: float) -> "OnlineModel":
        weights = run.model.arrays()
        state = {"weights": weights, "average": weights, "optimizer": without_momentum(run.optimizer), "waiting": {}}
        return cls(run.summary.model, run.snapshot.encoder, state, learning_rate)

    @property
    def encoder(self) -> Encoder:
        return self._admitted.encoder

    @property
    def average(self) -> Network:
        return self._loop.average

    def _build(self, state: Parts) -> None:
        self._sides = sides = table_sides(model := MODELS[self.kind](self.encoder))
        self._loop = TrainingLoop(model, self._learning_rate, lambda name: _TABLES[sides[name]])
        self._loop.restore({**state, "average": state["weights"] | state["average"]})
        own, averaged = dict(model.named_parameters()), dict(self.average.named_parameters())
        self._tables = {
            name: GrowingTable(own[name], averaged[name], self._loop.optimizer.sparse[own[name]], apart=side == "item")
            for name, side in sides.items()
        }
        for name, rows in state.get("rows", {}).items():
            self._tables[name].note_changes(rows)
        self._dense = {name: (own[name], averaged[name]) for name in own if name not in sides}
        self._shared = _read_by_item_stage(model, self.encoder) & self._dense.keys()
        self._context_tokens = _context_tokens(self.encoder)

    def freeze(self) -> None:
        self.is_frozen = True

    def thaw(self) -> None:
        """The average catches up with what the model has learned meanwhile."""
        if self.is_frozen:
            for own, averaged in (self._dense[name] for name in self._shared):
                averaged.copy_(own.detach())
            for table in self._tables.values():
                table.pass_on()
        self.is_frozen = False

    def lifted(self, lift: float) -> Network:
        """The average as it is now, with this added to the main label's logit."""
        network, calibration = copy.copy(self.average), self.average.calibration.clone()
        calibration.view(2, -1)[1, 0] += lift
        network._buffers = network._buffers | {"calibration": calibration}
        return network

    def state(self) -> dict[str, Columns]:
        return self._weights() | {"waiting": self._admitted.waiting, "owners": self._owners.all()}

    def _weights(self) -> dict[str, Columns]:
        state, shared = self._loop.state(), [name for name, table in self._tables.items() if not table.is_apart]
        return state | {"average": {name: each for name, each in state["average"].items() if name not in shared}}

    def changes(self) -> dict[str, Columns]:
        """The `CHANGED_PARTS`, which `with_changes` lays over the earlier state."""
        rows = {name: table.changed_rows() for name, table in self._tables.items()}
        weights = {part: at_rows(arrays, rows) for part, arrays in self._weights().items()}
        return weights | {"waiting": self._admitted.waiting, "new_owners": self._owners.new, "rows": rows}

    def rebase(self) -> None:
        """Count changes from the present state on."""
        old, waiting = self.encoder.vocabularies, self._admitted.waiting
        self._admitted = Admitted.of(with_joined_vocabularies(self.encoder), waiting)
        kept = np.concatenate([old.user.keys, old.pairs, *(each[:, 0] for each in waiting.values())])
        self._owners = OwnerNotes({name: rows[np.isin(rows[:, 0], kept)] for name, rows in self._owners.all().items()})
        for table in self._tables.values():
            table.forget_changes()

    def patchable(self) -> list[str]:
        """The parameters and buffers that may change while it is frozen."""
        return [*self._tables, *(name for name in self._dense if name not in self._shared), *lookups(self.average)]

    def patches(self, pairs_before: int) -> dict[str, Patch]:
        """For each of `patchable`, how the average has changed. It then had so many pairs."""
        tensors, patches = dict(self.average.named_parameters()) | lookups(self.average), {}
        for name in self.patchable():
            array, rows = tensors[name].numpy(), self._tables[name].changed_rows() if name in self._tables else None
            if name.endswith(".slots"):
                rows = np.unique(self.encoder.vocabularies.pairs[pairs_before:] % len(array))
            patches[name] = Patch(array) if rows is None else Patch(array[rows], rows)
        return patches

    def learned_items(self) -> Table:
        """The items whose own embeddings have changed, with those. It must have been frozen all the while."""
        bag, item_id = self.encoder.bags["item"], self.encoder.spec.data.item_id or ""
        if not bag.has_vocabulary(item_id):
            return Table.empty()
        names = [name for name, side in self._sides.items() if side == "item"]
        rows = np.unique(np.concatenate([self._tables[name].changed_rows() for name in names]))
        rows = rows[rows >= bag.reserved]
        # A value of another column turns into a key that no item has, which does no harm.
        keys = unmix(keys_at(self.encoder.vocabularies.item, rows - bag.reserved), salt(item_id))
        return Table(KeyIndex(keys), {name: self.average.get_parameter(name).numpy()[rows] for name in names})

    def _grow(self, events: Events) -> None:
        old, self._admitted = self.encoder, self._admitted.after(events.columns)
        encoder = self.encoder
        self._owners = self._owners.plus(owners_in(encoder, personal_embeddings(encoder), events.columns))
        sources = new_rows(old, encoder, events.columns, len(events))
        for name, table in self._tables.items():
            table.append(sources[self._sides[name]])
        if outgrows_slots(old, encoder):  # the graphs have that size built in, so no delta can follow
            self.thaw()
        for network in (self._loop.model, self.average):
            follow_vocabularies(network, encoder)

    def _own_item_rows(self, x: Batch) -> Tensor:
        """The rows of the item tables that a batch reads for its items' ids, and that no other item reads."""
        bag, item_id = self.encoder.bags["item"], self.encoder.spec.data.item_id or ""
        own = bag.owners == (bag.names.index(item_id) if bag.has_vocabulary(item_id) else -1)
        rows = x["item_ids"][:, torch.from_numpy(own)]
        return rows[rows >= bag.reserved].long()

    def _step(self, x: Batch) -> None:
        """Adam's step on this batch. For the context's rows, it is stretched to their own learning rate."""
        rows = torch.unique(x["user_ids"][:, self._context_tokens]).long()
        tables = [self._loop.model.get_parameter(name).data for name, side in self._sides.items() if side == "user"]
        before = [table[rows] for table in tables]
        self._loop.optimizer.step()
        for table, old in zip(tables, before, strict=True):
            table[rows] = old.lerp(table[rows], _CONTEXT_FACTOR / _FACTORS["user"])

    @torch.no_grad()
    def score(self, examples: Events) -> Array:
        x = to_torch(self.encoder.encode(examples.columns, len(examples)))
        return self.average.probabilities(x).numpy()

    @flushing_denormals()
    def learn(self, examples: Events, seed: int) -> Array:
        """One pass, in order, over events that have the histories and counters of their own moment.

        Returns each row's scores from just before its batch was learned."""
        scores = empty_scores(len(examples), self.encoder.heads)
        if not len(examples):
            return scores
        if (real := examples.views if examples.chances is None else examples["label"]).any():
            self._grow(examples.take(real))
        dropout, generator = FeatureDropout(self.encoder, torch.device("cpu")), torch.Generator().manual_seed(seed)
        followed = [pair for name, pair in self._dense.items() if not (self.is_frozen and name in self._shared)]
        weights, averages = [own.detach() for own, _ in followed], list[Tensor](each for _, each in followed)
        for rows in batches(examples):
            batch = examples.take(rows)
            x = to_torch(self.encoder.encode(batch.columns, len(batch)))
            with torch.no_grad():
                scores[rows] = self.average.probabilities(x).numpy()
            own_rows = self._own_item_rows(x) if self.is_frozen else None
            dropout(x, generator)
            loss_of_step(self._loop.model, self.encoder, x, batch).backward()  # type: ignore[no-untyped-call]
            updated = {table: table.rows_with_a_gradient() for table in self._tables.values()}
            self._step(x)
            for table, changed in updated.items():
                table.note_changes(changed.numpy())
                table.pass_on(changed if own_rows is None else own_rows)
            torch._foreach_lerp_(averages, weights, 1 / _AVERAGE_STEPS)
        return scores


def with_changes(state: Parts, changes: Parts) -> dict[str, Columns]:
    """The state of a model that was in `state`, and has since had these `changes`."""
    result, rows = {**state, **changes}, changes["rows"]
    for part in ("weights", "average", "optimizer"):
        result[part] = {
            key: Patch(array, rows[name]).onto(state[part][key]) if (name := table_of(key)) in rows else array
            for key, array in changes[part].items()
        }
    return result


def _context_tokens(encoder: Encoder) -> Tensor:
    """bool [the user's tokens]: those of the context's features, but for any that reads the user's id."""
    bag, names = encoder.bags["user"], encoder.spec.features.context.keys() - personal_embeddings(encoder)
    return torch.from_numpy(np.isin(bag.owners, [at for at, name in enumerate(bag.names) if name in names]))


def _read_by_item_stage(model: Network, encoder: Encoder) -> set[str]:
    """The names of those parameters."""
    terms = model.item(to_torch(encoder.encode(encoder.blank(), 1)))
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad([each.sum() for each in terms.values()], parameters, allow_unused=True)
    return {name for name, gradient in zip(names, gradients, strict=True) if gradient is not None}
