"""Taking deleted users and items out of what the learner keeps and publishes."""

from dataclasses import replace
from itertools import compress

import numpy as np

from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.counts import Counts
from coldrank.features.encoder import Encoder
from coldrank.features.hashing import tuples
from coldrank.features.index import KeyIndex
from coldrank.features.values import Array, Columns, to_keys
from coldrank_training.models import Network
from coldrank_training.online.admission import table_sides

_CHUNK = 1 << 22  # keys looked up at a time


def without_deleted_items(sample: Sample, snapshot: FeatureSnapshot) -> Sample:
    if not snapshot.deletions["item"].tables:
        return sample
    named = [row.get(snapshot.spec.data.item_id or "") for row in sample.items]
    ids, items = (~snapshot.is_deleted("item", to_keys(each)) for each in (sample.item_ids, named))
    kept = {"item_ids": list(compress(sample.item_ids, ids)), "items": list(compress(sample.items, items))}
    return sample.model_copy(update=kept)


def without_counts(snapshot: FeatureSnapshot, users: Array) -> FeatureSnapshot:
    """For a merged snapshot. A key of a user and an item's value is a hash, so every value in the catalog is tried."""
    counts, user_id, item_columns = dict(snapshot.counts), snapshot.spec.data.user_id, snapshot.spec.columns("item")
    for name, operands in (snapshot.encoder.counters["user"] | snapshot.encoder.counters["pair"]).items():
        others = [operand for operand in operands if operand != user_id]
        if user_id not in operands or not set(others) <= item_columns.keys():
            continue
        columns = snapshot.stored("item", snapshot.items.index.keys, names=others)
        rows = (
            np.unique(np.concatenate(list(columns.values()), axis=1), axis=0, return_index=True)[1] if others else [0]
        )
        kept = np.ones(len(counts[name].index) + 1, bool)  # the last place takes the keys that are not found
        for some in np.array_split(users, len(users) * len(rows) // _CHUNK + 1):
            values = {other: np.tile(columns[other][rows], (len(some), 1)) for other in others}
            values[user_id or ""] = some.repeat(len(rows))[:, None]
            kept[counts[name].index.find(tuples([values[operand] for operand in operands]))] = False
        counts[name] = Counts.of(KeyIndex(counts[name].index.keys[kept[:-1]]), counts[name].totals[:-1][kept[:-1]])
    return replace(snapshot, counts=counts, ties={})


def without_embeddings(state: dict[str, Columns], model: Network, encoder: Encoder, users: Array) -> dict[str, Columns]:
    """A model's state in which these users' own rows are copies of a stranger's."""
    bag, user_id = encoder.bags["user"], encoder.spec.data.user_id or ""
    if not bag.has_vocabulary(user_id):
        return state
    ids = np.r_[users[bag.knows(user_id, users)], np.iinfo(np.int64).max]
    rows = bag.encode(encoder.blank(len(ids)) | {user_id: ids[:, None]}, len(ids))[0]
    rows, state = rows[:, bag.owners == bag.names.index(user_id)][:, 0], {part: dict(state[part]) for part in state}
    for table in (name for name, side in table_sides(model).items() if side == "user"):
        for part in state.values():
            for name in {table, f"{table}:exp_avg", f"{table}:exp_avg_sq"} & part.keys():
                part[name] = part[name].copy()
                part[name][rows[:-1]] = part[name][rows[-1]]
    return state
