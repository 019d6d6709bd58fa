"""The feature store: the current values of users, items, counters, histories and related items."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from coldrank.features.counts import Counts, Tallies
from coldrank.features.crosses import ENTITIES, Entity
from coldrank.features.decay import Decay
from coldrank.features.encoder import Encoder
from coldrank.features.hashing import mix, tuples
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.related import Neighbours, Recents
from coldrank.features.replay import counting, counts_after, remembering, replay
from coldrank.features.stamps import SECOND, stamps
from coldrank.features.table import Table
from coldrank.features.timed import Age, Dial
from coldrank.features.values import MISSING, Array, Columns, choose, is_missing, missing_column, take, with_width
from coldrank.spec import Side, Spec

_UNCHANGED = Layers()
_NO_NEIGHBOURS = Neighbours()


def id_column_of(spec: Spec, entity: Entity) -> str | None:
    return spec.data.user_id if entity == "user" else spec.data.item_id


def alias_of(users: Array, deleted_at: Array) -> Array:
    """`deleted_at` has the position of each user's last deletion, or 0."""
    return np.where(deleted_at > 0, mix(users, deleted_at.view(np.uint64)), users)


@dataclass(frozen=True)
class FeatureStore:
    """Training, the server and the learner all read it and update it through these methods, so their values agree.

    It never changes: an update gives a new store, which shares the large tables and lays the changes over them. So a
    request never sees half of a write.
    """

    encoder: Encoder  # it says which columns and counters are read
    users: Table  # with each user's latest histories
    items: Table
    counts: dict[str, Counts]  # by feature of `encoder.tallied`
    _: KW_ONLY
    changed_rows: dict[Entity, Layers] = field(default_factory=lambda: dict.fromkeys(ENTITIES, _UNCHANGED))
    # Of each id that was ever deleted: the `position` of that, and whether it is still `gone`.
    deletions: dict[Entity, Layers] = field(default_factory=lambda: dict.fromkeys(ENTITIES, _UNCHANGED))
    changed_counts: dict[str, Layers] = field(default_factory=dict)
    ties: dict[str, Layers] = field(default_factory=dict)  # by counter or history; see `replay`
    neighbours: dict[str, Neighbours] = field(default_factory=dict)  # by `related` feature
    newest: int | None = None  # the time of the newest event that it has counted, in microseconds

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    def table(self, entity: Entity) -> Table:
        return self.users if entity == "user" else self.items

    def stored(
        self,
        entity: Entity,
        keys: Array,
        rows: Array | None = None,
        names: list[str] | None = None,
        *,
        with_vectors: bool = False,
    ) -> Columns:
        """Some columns for these ids, by default all that the encoder reads. `rows` are theirs in the table, or -1.

        Vectors are large, and `derived` reads them in place. So they come as missing, unless they are asked for.
        """
        table, inputs, id_column = self.table(entity), self.encoder.inputs[entity], id_column_of(self.spec, entity)
        rows = table.index.find(keys) if rows is None else rows
        one = slice(row := int(rows[0]), row + 1) if len(rows) == 1 and rows[0] >= 0 else None
        columns, vectors = {}, {}
        for name in inputs if names is None else names:
            if name in self.encoder.vectors.sides and not with_vectors:
                vectors[name] = np.full((len(rows), 1), np.nan, np.float32)
            elif name in table.columns:
                columns[name] = table.columns[name][one] if one else table.read(name, rows)
            else:
                columns[name] = keys[:, None] if name == id_column else missing_column(inputs[name], len(rows))
        return self.changed_rows[entity].over(keys, columns) | vectors

    def is_deleted(self, entity: Entity, keys: Array) -> Array:
        """bool [n]: the ids that were deleted, and have not been written since."""
        return self.deletions[entity].over(keys, {"gone": np.zeros((len(keys), 1), bool)})["gone"][:, 0]

    def deleted_users(self) -> Array:
        """The keys of all the users who were ever deleted, including those who have come back."""
        return self.deletions["user"].whole().index.keys

    def deleted_at(self, users: Array) -> Array:
        """int64 [n]: the position of each user's last deletion, or 0."""
        return self.deletions["user"].over(users, {"position": np.zeros((len(users), 1), np.int64)})["position"][:, 0]

    def aliases(self, users: Array) -> Array:
        """The keys under which embeddings and counters know these users. Each deletion gives a user a new one, so
        whatever was learned or counted before it is out of reach, and they go on as a stranger would."""
        return alias_of(users, self.deleted_at(users))

    def with_aliases(self, columns: Columns) -> Columns:
        if not self.deletions["user"].tables or (user_id := self.spec.data.user_id) not in columns:
            return columns
        return columns | {user_id: self.aliases(columns[user_id][:, 0])[:, None]}

    @cached_property
    def _tallies(self) -> dict[str, Tallies]:
        return {name: Tallies(table, self.changed_counts.get(name, _UNCHANGED)) for name, table in self.counts.items()}

    def totals(self, counter: str, keys: Array) -> Array:
        """int64 [n, width]: the rows of keys [n]. A plain counter's are clicks and views."""
        return self._tallies[counter].read(keys)

    def counted(self, side: Side, columns: Columns) -> Columns:
        """The clicks and views of a side's plain counters. Those of a list are the sums over its values."""
        found = {}
        for name in self.encoder.counters[side]:
            keys = self._keys(name, columns)
            totals = self.totals(name, keys.ravel())
            found[name] = totals if keys.shape[1] == 1 else totals.reshape(*keys.shape, 2).sum(axis=1)
        return found

    def derived(self, side: Side, columns: Columns) -> Columns:
        """A side's values that do not depend on the moment: its plain counters, and what it reads of vectors."""
        found = self.counted(side, columns)
        return found | self.encoder.vectors.values(side, columns, self.tables) if self.encoder.vectors else found

    def with_vector_features(self, columns: Columns) -> Columns:
        """Some whole rows, with the vectors' components and the similarities, unless they have their own."""
        for side in self.encoder.counters:
            columns = columns | self.encoder.vectors.values(side, columns, self.tables, known=columns)
        return columns

    def tables(self, side: Side) -> list[Table]:
        """The users' or the items' table, and then the layers of changes to it."""
        entity: Entity = "user" if side == "user" else "item"
        return [self.table(entity), *self.changed_rows[entity].tables]

    def _keys(self, name: str, columns: Columns) -> Array:
        return tuples([columns[operand] for operand in self.encoder.tallied[name]])

    def timed(self, side: Side, columns: Columns, times: Array | int | None = None) -> Columns:
        """The values of a side's timed features, at one time or at one per row. By default, that is `newest`.

        Without feedback, counters and related items age only as far as the model was trained to expect.
        """
        if not self.encoder.timed[side]:
            return {}
        newest, horizon, found = int(self.newest or 0), self.encoder.statistics.horizon, Columns()
        times = np.array(newest if times is None else times, np.int64, ndmin=1)
        moments = stamps(times if horizon is None else np.minimum(times, newest + int(horizon * SECOND)))
        known_to = stamps(newest)
        for name, each in self.encoder.timed[side].items():
            sources = self.encoder.operands[name]
            match each:
                case Decay():
                    found[name] = each.values(self._tallies[name], self._keys(name, columns), moments, known_to)
                case Recents():
                    users, keys = self._keys(name, columns)[:, 0], columns[sources[0]][:, 0]
                    neighbours = self.neighbours.get(name, _NO_NEIGHBOURS)
                    found[name] = each.values(self._tallies[name], neighbours, users, keys, moments, known_to)
                case Age():
                    found[name] = each.values(columns[sources[0]], times)
                case Dial():
                    found[name] = each.values(times)
        return found

    def joined(self, columns: Columns, count: int, *, fill_gaps: bool = False) -> Columns:
        """Some rows with every column and history of the spec. Those that they lack come from the tables.

        With `fill_gaps`, so does each missing value in the columns that they have.
        """
        inputs = self.spec.inputs()
        whole = columns | {name: missing_column(inputs[name], count) for name in inputs if name not in columns}
        for entity in ENTITIES:
            names = [name for name in self.table(entity).columns if fill_gaps or name not in columns]
            if names and (id_column := id_column_of(self.spec, entity)):
                for name, stored in self.stored(entity, whole[id_column][:, 0], names=names).items():
                    whole[name] = choose(is_missing(whole[name]), stored, whole[name])
        return whole

    def completed(self, columns: Columns, *, fill_gaps: bool = False, times: Array | int | None = None) -> Columns:
        """As `joined`, with the counters, timed features and vectors' features too, unless the rows have their own.

        That is all that the encoder reads.
        """
        whole = self.joined(columns, count := len(next(iter(columns.values()))), fill_gaps=fill_gaps)
        whole, derived = self.with_vector_features(whole), Columns()
        for side, counters in self.encoder.counters.items():
            if not all(name in whole for name in (*counters, *self.encoder.timed[side])):
                derived |= self.counted(side, whole) | self.timed(side, whole, times)
        return {name: c if len(c) == count else c.repeat(count, axis=0) for name, c in derived.items()} | whole

    def with_rows(self, entity: Entity, changed: Table) -> Self:
        """`changed` has whole rows."""
        return replace(self, changed_rows=self.changed_rows | {entity: self.changed_rows[entity].plus(changed)})

    def with_deletions(self, entity: Entity, deletions: Table) -> Self:
        return replace(self, deletions=self.deletions | {entity: self.deletions[entity].plus(deletions)})

    def with_totals(self, counter: str, keys: Array, totals: Array) -> Self:
        layers = self.changed_counts.get(counter, _UNCHANGED).plus(
            Table(KeyIndex(keys), {"totals": np.ascontiguousarray(totals)})
        )
        return replace(self, changed_counts=self.changed_counts | {counter: layers})

    def replay_counters(
        self,
        columns: Columns,
        times: Array,
        clicks: Array,
        views: Array,
        bots: Array | None = None,
        *,
        with_seen: bool = True,
    ) -> tuple[Columns, Self]:
        """The plain counters that each of some events saw, and the store after them all.

        The events of `bots` move only the counters that have the user's id among their columns. A server needs only the
        store, which is quicker without `with_seen`.
        """
        if not len(times):
            return {}, self
        newest = int(times.max())
        seen, store = Columns(), replace(self, newest=newest if self.newest is None else max(self.newest, newest))
        timed = self.encoder.timed["user"] | self.encoder.timed["pair"]
        for name, sources in self.encoder.tallied.items():
            keys, current = self._keys(name, columns), partial(self.totals, name)
            counted = np.True_ if bots is None or self.spec.data.user_id in sources else ~bots
            if isinstance(each := timed.get(name), Decay):
                store = store.with_totals(name, *each.updated(keys, times, clicks & counted, views & counted, current))
            elif isinstance(each, Recents):
                values = columns[self.encoder.operands[name][0]][:, 0]
                store = store.with_totals(name, *each.updated(keys[:, 0], values, times, clicks, current))
            elif not with_seen:
                store = store.with_totals(name, *counts_after(keys, clicks & counted, views & counted, current))
            else:
                update = counting(clicks & counted, views & counted)
                run = replay(keys, times, current, self.ties.get(name, _UNCHANGED), update)
                sums = [np.bincount(run.events, column, len(times)) for column in run.seen.T]
                seen[name] = np.stack(sums, axis=1).astype(np.int64)
                store = replace(store.with_totals(name, run.keys, run.rows), ties=store.ties | {name: run.ties})
        return seen, store

    def replay_histories(self, columns: Columns, times: Array, clicks: Array) -> tuple[Columns, Self]:
        """The histories that each of some events saw, and the store after them all."""
        seen, store = Columns(), self
        for name, history in self.spec.histories().items() if len(times) else ():
            users, ties = columns[self.spec.data.user_id or ""], self.ties.get(name, _UNCHANGED)
            run = replay(
                users, times, partial(self._history, name), ties, remembering(clicks, columns[history.history])
            )
            seen[name] = np.full((len(times), history.length), MISSING)
            seen[name][run.events] = run.seen
            clicked = np.isin(run.keys, users[clicks])
            rows = store.stored("user", run.keys[clicked], names=list(self.users.columns), with_vectors=True)
            rows[name] = run.rows[clicked]
            store = store.with_rows("user", Table(KeyIndex(run.keys[clicked]), rows))
            store = replace(store, ties=store.ties | {name: run.ties})
        return seen, store

    def _history(self, name: str, users: Array) -> Array:
        return with_width(self.stored("user", users, names=[name])[name], self.spec.histories()[name].length)

    def merged_counts(self, names: Iterable[str] | None = None) -> dict[str, Counts]:
        counts = {name: self.counts[name] for name in (self.counts if names is None else names)}
        for name in counts.keys() & self.changed_counts.keys():
            table = self.changed_counts[name].onto(Table(counts[name].index, {"totals": counts[name].totals[:-1]}))
            counts[name] = Counts.of(table.index, table.columns["totals"])
        return counts

    def merged(self) -> Self:
        """The same values, with the changes merged into the tables."""
        users, items = (self.changed_rows[entity].onto(self.table(entity)) for entity in ENTITIES)
        return replace(
            self,
            users=_without(users, self.is_deleted("user", users.index.keys)),
            items=_without(items, self.is_deleted("item", items.index.keys)),
            counts=self.merged_counts(),
            changed_rows=dict.fromkeys(ENTITIES, _UNCHANGED),
            changed_counts={},
        )


def _without(table: Table, rows: Array) -> Table:
    return Table(KeyIndex(table.index.keys[~rows]), take(table.columns, ~rows)) if rows.any() else table
