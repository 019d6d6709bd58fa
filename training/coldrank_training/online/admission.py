"""Giving values an embedding of their own once they have become frequent."""

import numpy as np

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.index import KeyIndex
from coldrank.features.state import Vocabularies
from coldrank.features.values import Array, Columns
from coldrank.spec import Side
from coldrank_training.models.embeddings import Combines, SideFields
from coldrank_training.models.network import Network

_MOST_WAITING = 1_000_000  # rare values that are counted, per vocabulary. Beyond that, the rarest are forgotten


def admit(encoder: Encoder, waiting: Columns, columns: Columns) -> tuple[Encoder, Columns]:
    """The encoder with the values that these rows make frequent appended, and what still waits: keys and counts."""
    old, settings, still = encoder.vocabularies, encoder.spec.train, Columns()

    def extended(name: str, known: Array, seen: Array, least: int) -> Array:
        before = waiting.get(name, np.empty((0, 2), np.int64))
        seen = seen[~np.isin(seen, known)]
        keys, owners = np.unique(np.r_[before[:, 0], seen], return_inverse=True)
        counts = np.bincount(owners, np.r_[before[:, 1], np.ones(len(seen))], len(keys)).astype(np.int64)
        ranked = np.stack([keys, counts], axis=1)[np.argsort(-counts, kind="stable")]
        still[name] = ranked[ranked[:, 1] < least][:_MOST_WAITING]
        return np.concatenate([known, ranked[ranked[:, 1] >= least, 0].astype(known.dtype)])

    user, item = (
        KeyIndex(extended(entity, getattr(old, entity).keys, encoder.bags[entity].words(columns), settings.min_count))
        for entity in ENTITIES
    )
    pairs = extended("pairs", old.pairs, encoder.crosses.pairs(columns), settings.min_pair_count)
    return Encoder(encoder.spec, encoder.statistics, Vocabularies(user, item, pairs)), still


def table_sides(model: Network) -> dict[str, Side]:
    """By parameter name: whose vocabulary each embedding table follows."""
    return {
        f"{name}.pooled.table": module.entity if isinstance(module, SideFields) else "pair"
        for name, module in model.named_modules()
        if isinstance(module, SideFields | Combines)
    }


def source_rows(old: Encoder, new: Encoder, columns: Columns, count: int) -> dict[Side, Array]:
    """Per side: for each row of the grown table, the present row that it starts as.

    That is the row which the value has read so far, so admitting it changes no score: its feature's row for unknown
    values, or for a pair the zero row, which stays last.
    """
    sides: dict[Side, Array] = {
        "pair": np.arange(len(new.vocabularies.pairs) + 1).clip(max=len(old.vocabularies.pairs))
    }
    for entity in ENTITIES:
        before, after = (encoder.bags[entity].encode(columns, count)[0] for encoder in (old, new))
        sides[entity] = np.minimum(np.arange(new.bags[entity].rows), old.bags[entity].rows - 1)
        sides[entity][after] = before
    return sides


def grown(arrays: Columns, model: Network, sources: dict[Side, Array]) -> Columns:
    """A model's weights, or its optimizer's state, with each table's rows taken from `sources`."""
    sides, result = table_sides(model), dict(arrays)
    for key, array in arrays.items():
        name, _, part = key.partition(":")
        if name in sides and part != "step":
            result[key] = array[sources[sides[name]]]
    return result
