"""`evaluate --by`: the groups that a column divides a log's rows into."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from coldrank.bundle.bundle import Bundle
from coldrank.errors import SpecError
from coldrank.events.batch import Events
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array, key_of
from coldrank.kinds import Fitted, kind_of
from coldrank.spelling import sampled_texts, spelt
from coldrank_training.data.kinds import CATEGORY, FEW, NAMED_AS_ID, NUMBER
from coldrank_training.data.log import StoredLog
from coldrank_training.data.sheet import folded
from coldrank_training.evaluation.ranges import as_amounts, cuts_of

MAX_GROUPS = 1000
_DAY = 86_400 * 10**6  # microseconds
_AMOUNTS = ""  # the name of the column that holds the values as numbers, until the groups are settled
_SAMPLE_ROWS = 200_000


class Grouping:
    """Each group has a key. The log's time is grouped by day, and a number that the model reads by its buckets.
    Any other column of many numbers is cut into ranges.

    The log must be read with this `spec` and these `items`, which have the column even if the model's do not.
    """

    def __init__(self, bundle: Bundle, name: str) -> None:
        self._bundle, snapshot, spec, data = bundle, bundle.snapshot, bundle.spec, bundle.spec.data
        own = spec.columns() | dict.fromkeys(data.outcomes, NUMBER)
        known = [*own, *filter(None, (data.time, data.request_id)), *snapshot.attributes.kinds]
        self.name = name if name in known else next((each for each in known if folded(each) == folded(name)), name)
        self._is_time, self.is_added = self.name == data.time, self.name not in (*own, data.time)
        column = own.get(self.name) or snapshot.attributes.kinds.get(self.name, CATEGORY)
        self._kind, self._edges = kind_of(column), snapshot.encoder.statistics.edges.get(self.name, ())
        if self.name == data.request_id or not (self._kind.is_category or column.kind in ("number", "time")):
            what = "the request id" if self.name == data.request_id else f"a {column.kind}"
            raise SpecError(f"--by: {name!r} is {what}; name a category, a number or a time")
        self.spec, self.items = spec, snapshot.items
        if self.is_added:
            features = spec.features.model_copy(update={"context": spec.features.context | {self.name: column}})
            self.spec = spec.model_copy(update={"features": features})
            if (stored := snapshot.attributes.table.columns.get(self.name)) is not None:
                self.items = Table(self.items.index, self.items.columns | {self.name: stored})
        self._values: dict[int, Any] = {}
        is_declared = self.name in known  # the kind of any other column shows only in its values
        self._may_be_cut = not (self._is_time or self._edges or (is_declared and self._kind.keyed))
        self._may_be_cut &= not NAMED_AS_ID.search(self.name)

    def log_of(self, batches: Iterable[Events]) -> StoredLog:
        """With the fact `group`, and with only the model's own columns."""
        log = StoredLog.of(map(self._by_value, batches))
        if self._may_be_cut and len(self._values.keys() - {MISSING}) > FEW:
            sample = log.only([_AMOUNTS]).draw(_SAMPLE_ROWS, np.random.default_rng(0)).columns[_AMOUNTS]
            self._kind = kind_of(NUMBER) if self._kind.keyed else self._kind
            self._edges, self._values = cuts_of(sample) or (0.0,), {}
            log = StoredLog.of(map(self._by_range, log))
        return log.only([*self._bundle.spec.columns(), *self.spec.data.outcomes])

    def _by_value(self, batch: Events) -> Events:
        amounts = self._amounts(batch) if self._may_be_cut else None
        self._may_be_cut = amounts is not None
        self._note(keys := self._keys(batch), batch)
        return batch.with_columns(batch.columns | ({} if amounts is None else {_AMOUNTS: amounts})).with_facts(
            group=keys
        )

    def _by_range(self, part: Events) -> Events:
        self._note(keys := self._kind.keys(part.columns[_AMOUNTS], Fitted(scale=self._edges))[:, 0], part)
        return part.with_facts(group=keys)

    def _amounts(self, batch: Events) -> Array | None:
        if not self._kind.keyed:
            return batch.columns[self.name].astype(np.float64)
        return as_amounts(batch.values[self.name]) if self.name in batch.values else np.full((len(batch), 1), np.nan)

    def _note(self, keys: Array, batch: Events) -> None:
        """Remembers what the keys stand for, up to a few more than there may be groups."""
        distinct, firsts = (each[: MAX_GROUPS + 1].tolist() for each in np.unique(keys, return_index=True))
        for key, row in zip(distinct, firsts, strict=True):
            if key not in self._values and len(self._values) <= MAX_GROUPS:
                self._values[key] = None if key == MISSING else self._value(key, batch, row)
        if len(self._values) > MAX_GROUPS and not self._may_be_cut:
            raise SpecError(f"--by: {self.name!r} has over {MAX_GROUPS:,} values; add a coarser column to the log")

    def values(self) -> dict[int, Any]:
        """What each key that has been seen stands for: in ascending order, with text after numbers, and None last."""

        def place(key: int) -> tuple[int, Any]:
            if (value := self._values[key]) is None:
                return 2, 0
            return (0, key) if self._edges else (isinstance(value, str), value)

        return {key: self._values[key] for key in sorted(self._values, key=place)}

    def _keys(self, batch: Events) -> Array:
        if self._is_time:
            return batch["time"] // _DAY
        column = batch.columns[self.name]
        if self._edges:
            return self._kind.keys(column, Fitted(scale=self._edges))[:, 0]
        if self._kind.keyed:
            return column[:, 0]
        return np.where(np.isnan(column), MISSING, (column.astype(np.float64) + 0.0).view(np.int64))[:, 0]

    def _value(self, key: int, batch: Events, row: int) -> Any:
        if self._is_time:
            return str(np.datetime64(key, "D"))
        if self._edges:
            low, high = (self._shown(self._edges[at]) if 0 <= at < len(self._edges) else None for at in (key - 1, key))
            return f"below {high}" if low is None else f"from {low}" + ("" if high is None else f" to {high}")
        if not self._kind.keyed:
            return self._shown(float(str(batch.columns[self.name][row, 0])))  # a float32 with its own digits
        written = batch.values[self.name][row].as_py() if self.name in batch.values else None
        return self._spell(key, {key: str(written).strip()} if written is not None and key_of(written) == key else {})

    def _shown(self, number: float) -> Any:
        value = self._kind.to_json([number], str)
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value

    def _spell(self, key: int, texts: dict[int, str]) -> int | str:
        value = spelt(key, texts or self._sampled_texts, self._bundle.snapshot.attributes)
        return f"key {key}" if value is None else value

    @cached_property
    def _sampled_texts(self) -> dict[int, str]:
        return sampled_texts(self._bundle)
