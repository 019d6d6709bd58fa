"""Pairs of a user and an item that the log never showed, as the server would encode them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.values import Array, Columns, missing_column, take
from coldrank.spec import Spec
from coldrank_export.staged import Batch, Staged, to_torch
from coldrank_training.data.log import Dataset
from coldrank_training.fitting.encoded import rows_of

POOL = 200_000  # the most users, and the most items, that pairs are drawn from at a time
POOL_PARTS = 8  # a pool's rows come from this many parts of the log


def catalog_rows(spec: Spec, dataset: Dataset, random: np.random.Generator, most: int = POOL) -> Columns:
    """Up to `most` distinct items as raw columns: the catalog's, or the log's own if there is no item id.

    The catalog is as it would be without the test rows, so that those shape no model. Its items were in no request, so
    their candidate values are missing.
    """
    table, names = dataset.trained_items, spec.columns("item")
    if not len(table):
        log = dataset.train.only(spec.columns("item", "candidate")).draw(most, random, POOL_PARTS)
        return log.columns or {"": np.arange(len(log))[:, None]}
    rows = random.choice(len(table), min(most, len(table)), replace=False)
    items = {name: table.read(name, rows) if name in table.columns else table.index.keys[rows, None] for name in names}
    return items | {name: missing_column(column, len(rows)) for name, column in spec.columns("candidate").items()}


def query_rows(snapshot: FeatureSnapshot, log: Events, random: np.random.Generator, most: int = POOL) -> Columns:
    """Up to `most` of a log's rows, for their users and contexts, with their own features or else the server's."""
    rows = random.permutation(len(log))[:most]
    return snapshot.completed(take(log.columns, rows))


class Pairs:
    """Any of some users with any of some items, for the models that share one encoder.

    Timed features are read from the snapshot, unless the items bring values of their own. An item keeps its candidate
    values, whoever it is paired with.
    """

    def __init__(self, snapshot: FeatureSnapshot, users: Columns, items: Columns, device: torch.device) -> None:
        self._snapshot, self._device = snapshot, device
        raw: dict[Entity, Columns] = {"user": users, "item": items}
        self.sizes = {entity: len(next(iter(raw[entity].values()))) for entity in ENTITIES}
        encoder = snapshot.encoder
        self._encoded = {
            entity: to_torch(
                encoder.encode_entity(entity, raw[entity] | snapshot.derived(entity, raw[entity]), size), device
            )
            for entity, size in self.sizes.items()
        }
        self._crossed = {name for entity in ENTITIES for name in encoder.crosses.encode(entity, encoder.blank())}
        counted = {source for name in encoder.crosses.dense for source in encoder.operands[name]}
        counted |= {source for sources in encoder.tallied.values() for source in sources}
        counted |= {source for sources in encoder.crosses.candidates.sources.values() for source in sources}
        self._timed = {name: items[name] for name in encoder.timed["pair"] if name in items}
        self._counted = {
            entity: {n: raw[entity][n] for n in encoder.inputs[entity] if n in counted} for entity in ENTITIES
        }
        self._counted["item"] |= {name: items[name] for name in encoder.inputs["candidate"]}

    def batch(self, users: Tensor, items: Tensor, user_at: Tensor, item_at: Tensor) -> "PairBatch":
        """Pair p is `users[user_at[p]]` with `items[item_at[p]]`. All four are on the CPU."""
        columns = take(self._counted["user"], users[user_at].numpy()) | take(
            self._counted["item"], items[item_at].numpy()
        )
        timed = take(self._timed, items[item_at].numpy()) or self._snapshot.timed("pair", columns)
        values = self._snapshot.encoder.crosses.values(columns | self._snapshot.derived("pair", columns) | timed)
        user, item = (
            rows_of(self._encoded[entity], rows.to(self._device))
            for entity, rows in zip(ENTITIES, (users, items), strict=True)
        )
        places = user_at.to(self._device), item_at.to(self._device)
        return PairBatch(user, item, to_torch(values, self._device), *places, self._crossed)

    def lists(self, models: Sequence[Staged], candidates: Array) -> Array:
        """The main head's mean logits [users, N]. The users are split evenly over the lists of items `candidates`."""
        every, lists = torch.arange(candidates.shape[1]), []
        groups = torch.arange(self.sizes["user"]).tensor_split(len(candidates))
        for users, items in zip(groups, torch.from_numpy(candidates), strict=True):
            user_at, item_at = torch.cartesian_prod(torch.arange(len(users)), every).T
            logits = self.batch(users, items, user_at, item_at).mean_logits(models)
            lists.append(logits.view(len(users), len(every), -1)[:, :, 0])
        return torch.cat(lists).cpu().numpy()


@dataclass(frozen=True)
class PairBatch:
    """The user and item stages run once per distinct user and item, as they do in the server."""

    user: Batch
    item: Batch
    pair: Batch
    user_at: Tensor
    item_at: Tensor
    crossed: set[str]  # the encoder's user and item tensors that the pair stage reads too

    def logits(self, model: Staged) -> Tensor:
        x = dict(self.pair)
        for own, stage, at in ((self.user, model.user, self.user_at), (self.item, model.item, self.item_at)):
            x |= rows_of({name: own[name] for name in self.crossed & own.keys()} | stage(own), at)
        return model.pair(x).float()

    @torch.no_grad()
    def mean_logits(self, models: Sequence[Staged]) -> Tensor:
        """Calibrated."""
        return torch.stack([each.calibrated(self.logits(each)) for each in models]).mean(dim=0)
