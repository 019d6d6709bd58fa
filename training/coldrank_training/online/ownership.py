"""Finding the entries of counters and vocabularies that are about one user.

A key is a hash of the user's id and other values, so it does not say whose it is. The learner notes the owner of each
key that feedback brings. The keys from the training log are found by trying the id with every value that the run holds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from coldrank.features.crosses import ENTITIES
from coldrank.features.encoder import Encoder
from coldrank.features.hashing import mix, salt, tuples
from coldrank.features.state import Inputs
from coldrank.features.store import id_column_of
from coldrank.features.values import MISSING, Array, Columns, is_missing, missing_column, take
from coldrank.spec import Combine
from coldrank_training.run import Run

Owners = Columns  # by feature, int64 [n, 2]: a key, and the user whom it is about
_CHUNK = 1 << 16  # rows of values that are tried at a time
_NONE = np.empty((0, 2), np.int64)


def personal_counters(encoder: Encoder) -> list[str]:
    return [name for name, sources in encoder.tallied.items() if encoder.spec.data.user_id in sources]


def personal_embeddings(encoder: Encoder) -> list[str]:
    """The user's id, unless users share its embeddings by hash, and each combine that reads it."""
    user_id = encoder.spec.data.user_id or ""
    combines = [name for name, f in encoder.features.items() if isinstance(f, Combine) and user_id in f.combine]
    return [user_id, *combines] if encoder.bags["user"].has_vocabulary(user_id) else combines


def _sources(encoder: Encoder, name: str) -> tuple[str, ...]:
    return encoder.tallied.get(name) or encoder.operands[name] or (name,)


def _keys(encoder: Encoder, name: str, columns: Columns) -> Array:
    """[n, L]: some rows' keys for a feature, as its counter or its vocabulary spells them."""
    if name in encoder.tallied:
        return tuples([columns[source] for source in encoder.tallied[name]])
    if name in encoder.crosses.candidates.coded:
        return encoder.crosses.candidates.words(name, columns)
    for cross in encoder.crosses.combines:
        if cross.name == name:
            return encoder.crosses.words(cross, columns)
    keys = Inputs(encoder.spec, encoder.statistics).tuples(_sources(encoder, name), columns)
    return np.where(keys == MISSING, MISSING, mix(keys, salt(name)))


def owners_in(encoder: Encoder, names: Sequence[str], columns: Columns) -> Owners:
    """The keys that some events have. One of the id alone needs no note."""
    found = Owners()
    for name in names:
        if len(_sources(encoder, name)) > 1:
            rows, places = ((keys := _keys(encoder, name, columns)) != MISSING).nonzero()
            found[name] = np.c_[keys[rows, places], columns[encoder.spec.data.user_id or ""][rows, 0]]
    return found


@dataclass(frozen=True)
class OwnerNotes:
    """Those since the last full checkpoint are kept apart, so that a round sorts and saves only these."""

    old: Owners = field(default_factory=dict)
    new: Owners = field(default_factory=dict)

    def plus(self, more: Owners) -> "OwnerNotes":
        return OwnerNotes(self.old, _united(self.new, more))

    def all(self) -> Owners:
        return _united(self.old, self.new) if self.new else self.old


def _united(first: Owners, second: Owners) -> Owners:
    both = {name: np.r_[first.get(name, _NONE), second.get(name, _NONE)] for name in first | second}
    return {name: rows[np.unique(rows[:, 0], return_index=True)[1]] for name, rows in both.items()}


def without_users(owners: Owners, users: Array) -> Owners:
    return {name: rows[~np.isin(rows[:, 1], users)] for name, rows in owners.items()}


def keys_of(users: Array, name: str, owners: Owners, run: Run) -> Iterator[Array]:
    """In chunks, the keys that these users may have for a feature."""
    noted, encoder = owners.get(name, _NONE), run.snapshot.encoder
    yield noted[np.isin(noted[:, 1], users), 0]
    user_id, of_items = encoder.spec.data.user_id or "", encoder.spec.columns("item")
    others = [source for source in _sources(encoder, name) if source != user_id]
    together = [source for source in others if source in of_items]
    groups = [{user_id: users[:, None]}]
    if len(together) > 1:  # only an item's own values meet, which is far fewer than every pairing
        groups.append(run.snapshot.stored("item", run.snapshot.items.index.keys, names=together))
        others = [source for source in others if source not in together]
    groups += [{source: _known_values(run, source)} for source in others]
    sizes = [len(next(iter(group.values()))) for group in groups]
    for start in range(0, total := math.prod(sizes), _CHUNK):
        picks = np.unravel_index(np.arange(start, min(start + _CHUNK, total)), sizes)
        parts = (take(group, rows) for group, rows in zip(groups, picks, strict=True))
        yield _keys(encoder, name, {source: values for part in parts for source, values in part.items()}).ravel()


def _known_values(run: Run, name: str) -> Array:
    """[n, 1]: a column's values in the run's tables and held-out rows. Of a number, one per bucket."""
    snapshot, spec = run.snapshot, run.snapshot.spec
    source = history.history if (history := spec.histories().get(name)) else name
    parts = [missing_column(spec.inputs()[name], 0)]
    parts += [log.columns[source] for log in run.holdouts.values() if source in log.columns]
    for entity in ENTITIES:
        table = snapshot.table(entity)
        if source == id_column_of(spec, entity):
            parts.append(table.index.keys)
        elif source in table.columns:
            parts.append(table.columns[source])
    values = np.unique(np.concatenate([part.ravel() for part in parts]))[:, None]
    values = values[~is_missing(values)]
    keys = Inputs(spec, snapshot.encoder.statistics).tuples((name,), {name: values})[:, 0]
    return np.asarray(values[np.unique(keys, return_index=True)[1]])
