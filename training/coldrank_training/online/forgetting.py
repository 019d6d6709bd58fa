"""Taking deleted users and items out of what the learner keeps and publishes."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np

from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.counts import Counts
from coldrank.features.encoder import Encoder
from coldrank.features.extended import joined
from coldrank.features.index import KeyIndex
from coldrank.features.state import Vocabularies
from coldrank.features.values import Array, to_keys
from coldrank.spec import Side
from coldrank_training.checkpoint import Parts
from coldrank_training.online.admission import grown
from coldrank_training.online.online_model import OnlineModel
from coldrank_training.online.ownership import Owners, keys_of, personal_counters, personal_embeddings, without_users
from coldrank_training.run import Run


def without_deleted_items(sample: Sample, snapshot: FeatureSnapshot) -> Sample:
    if not snapshot.deletions["item"].tables:
        return sample
    named = [row.get(snapshot.spec.data.item_id or "") for row in sample.items]
    exact = snapshot.spec.data.exact_accents
    ids, items = (~snapshot.is_deleted("item", to_keys(each, exact)) for each in (sample.item_ids, named))
    kept = {"item_ids": list(compress(sample.item_ids, ids)), "items": list(compress(sample.items, items))}
    return sample.model_copy(update=kept)


def without_counts(snapshot: FeatureSnapshot, users: Array, owners: Owners, run: Run) -> FeatureSnapshot:
    """For a merged snapshot."""
    counts = dict(snapshot.counts)
    for name in personal_counters(snapshot.encoder):
        index = counts[name].index
        kept = ~_among(index, keys_of(users, name, owners, run))
        counts[name] = Counts.of(KeyIndex(index.keys[kept]), counts[name].totals[:-1][kept])
    activity = snapshot.activity
    if activity:
        activity = replace(activity, users=np.setdiff1d(activity.users, users))
    return replace(snapshot, counts=counts, ties={}, activity=activity)


def without_embeddings(model: OnlineModel, users: Array, run: Run) -> tuple[Encoder, Parts]:
    """A model's encoder and state without these users' own embeddings, or their values that are waiting for one."""
    encoder, state = model.encoder, model.state()
    old, waiting = encoder.vocabularies, dict(state["waiting"])
    kept = {}
    for vocabulary, side, known in (("user", "user", old.user.keys), ("pairs", "pair", old.pairs)):
        names = [name for name in personal_embeddings(encoder) if encoder.spec.side(name) == side]
        rare = waiting.get(vocabulary, np.empty((0, 2), np.int64))
        theirs = (keys for name in names for keys in keys_of(users, name, state["owners"], run))
        stays = ~_among(KeyIndex(np.r_[known, rare[:, 0]]), theirs)
        kept[side], waiting[vocabulary] = np.flatnonzero(stays[: len(known)]), rare[stays[len(known) :]]
    reserved = encoder.bags["user"].reserved
    rows: dict[Side, Array] = {
        "user": np.r_[np.arange(reserved), reserved + kept["user"]],
        "item": np.arange(encoder.bags["item"].rows),
        "pair": np.r_[kept["pair"], len(old.pairs)],
    }
    vocabularies = Vocabularies(KeyIndex(old.user.keys[kept["user"]]), joined(old.item), old.pairs[kept["pair"]])
    state |= {part: grown(state[part], model.average, rows) for part in ("weights", "average", "optimizer")}
    state |= {"waiting": waiting, "owners": without_users(state["owners"], users)}
    return Encoder(encoder.spec, encoder.statistics, vocabularies), state


def _among(index: KeyIndex, chunks: Iterable[Array]) -> Array:
    """bool [keys]: those of an index that are in any of the chunks."""
    found = np.zeros(len(index) + 1, bool)  # the last place takes the keys that the index lacks
    for keys in chunks:
        found[index.find(keys)] = True
    return found[:-1]
