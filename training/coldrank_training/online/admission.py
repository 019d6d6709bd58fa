"""Giving values an embedding of their own once they have become frequent."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.extended import extended, joined
from coldrank.features.index import KeyIndex
from coldrank.features.state import Vocabularies
from coldrank.features.values import Array, Columns
from coldrank.spec import Side
from coldrank_training.models.din import Din
from coldrank_training.models.embeddings import Combines, SideFields
from coldrank_training.models.network import Network
from coldrank_training.online.tables import at_rows

_MOST_WAITING = 1_000_000  # rare values that are counted, per vocabulary. Beyond that, the rarest are forgotten


class Admitted(NamedTuple):
    encoder: Encoder
    pairs: KeyIndex  # of the encoder's, which it only lists
    waiting: Columns  # by vocabulary, int64 [n, 2]: a key that is still too rare, and its count

    @classmethod
    def of(cls, encoder: Encoder, waiting: Columns) -> "Admitted":
        return cls(encoder, KeyIndex(encoder.vocabularies.pairs.astype(np.int64)), waiting)

    def after(self, columns: Columns) -> "Admitted":
        """With the values that these rows make frequent appended."""
        encoder, settings, waiting = self.encoder, self.encoder.spec.train, Columns()

        def frequent(name: str, known: KeyIndex, seen: Array, least: int) -> Array:
            before = self.waiting.get(name, np.empty((0, 2), np.int64))
            seen = seen[known.find(seen.astype(np.int64)) < 0]
            keys, owners = np.unique(np.r_[before[:, 0], seen], return_inverse=True)
            counts = np.bincount(owners, np.r_[before[:, 1], np.ones(len(seen))], len(keys)).astype(np.int64)
            ranked = np.stack([keys, counts], axis=1)[np.argsort(-counts, kind="stable")]
            waiting[name] = ranked[ranked[:, 1] < least][:_MOST_WAITING]
            return np.asarray(ranked[ranked[:, 1] >= least, 0])

        old, words = encoder.vocabularies, {entity: bag.words(columns) for entity, bag in encoder.bags.items()}
        user = extended(old.user, frequent("user", old.user, words["user"], settings.min_count))
        item = extended(old.item, frequent("item", old.item, words["item"], settings.min_count))
        pairs = frequent("pairs", self.pairs, encoder.crosses.pairs(columns), settings.min_pair_count)
        vocabularies = Vocabularies(user, item, np.concatenate([old.pairs, pairs.astype(old.pairs.dtype)]))
        return Admitted(Encoder(encoder.spec, encoder.statistics, vocabularies), extended(self.pairs, pairs), waiting)


def with_joined_vocabularies(encoder: Encoder) -> Encoder:
    old = encoder.vocabularies
    return Encoder(encoder.spec, encoder.statistics, Vocabularies(joined(old.user), joined(old.item), old.pairs))


def admit(encoder: Encoder, waiting: Columns, columns: Columns) -> tuple[Encoder, Columns]:
    """`Admitted.after` in one step, for a caller that has few and large batches."""
    admitted = Admitted.of(encoder, waiting).after(columns)
    return with_joined_vocabularies(admitted.encoder), admitted.waiting


def table_sides(model: Network) -> dict[str, Side]:
    """By parameter name: whose vocabulary each embedding table follows."""
    return {
        f"{name}.pooled.table": module.entity if isinstance(module, SideFields) else "pair"
        for name, module in model.named_modules()
        if isinstance(module, SideFields | Combines)
    }


def new_rows(old: Encoder, new: Encoder, columns: Columns, count: int) -> dict[Side, Array]:
    """Per side: for each row that its tables gain, the present row that it starts as.

    That is the row which the value has read so far, so admitting it changes no score: its feature's row for unknown
    values, or for a pair the zero row, which stays last.
    """
    pairs = len(old.vocabularies.pairs)
    sides: dict[Side, Array] = {"pair": np.full(len(new.vocabularies.pairs) - pairs, pairs)}
    for entity in ENTITIES:
        rows = old.bags[entity].rows
        sides[entity] = np.zeros(new.bags[entity].rows - rows, np.int64)
        if len(sides[entity]):
            before, after = (encoder.bags[entity].encode(columns, count)[0] for encoder in (old, new))
            sides[entity][after[after >= rows] - rows] = before[after >= rows]
    return sides


def source_rows(old: Encoder, new: Encoder, columns: Columns, count: int) -> dict[Side, Array]:
    """As `new_rows`, for every row of the grown tables."""
    sizes: dict[str, int] = {"pair": len(old.vocabularies.pairs) + 1}
    sizes |= {entity: bag.rows for entity, bag in old.bags.items()}
    return {side: np.r_[np.arange(sizes[side]), rows] for side, rows in new_rows(old, new, columns, count).items()}


def grown(arrays: Columns, model: Network, sources: dict[Side, Array]) -> Columns:
    """A model's weights, or its optimizer's state, with each table's rows taken from `sources`."""
    return at_rows(arrays, {name: sources[side] for name, side in table_sides(model).items()})


def outgrows_slots(old: Encoder, new: Encoder) -> bool:
    """Whether the table that finds a pair's row has to double, which moves every entry of it."""
    return Combines.slot_count(len(old.vocabularies.pairs)) != Combines.slot_count(len(new.vocabularies.pairs))


def follow_vocabularies(model: Network, encoder: Encoder) -> None:
    """Bring a model's `lookups` up to an encoder that has grown."""
    for module in model.modules():
        if isinstance(module, Combines):
            module.follow(encoder.vocabularies.pairs)
    if isinstance(model, Din):
        model.follow(encoder)


def lookups(model: Network) -> dict[str, Tensor]:
    """By name, the buffers that lead from a value to its embedding, and so change as the vocabularies grow."""
    buffers = model.named_buffers()
    return {name: each for name, each in buffers if name.rpartition(".")[2] in ("slots", "last", "item_rows")}
