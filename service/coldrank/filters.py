"""A request's `where` and `exclude`: checked, and then applied to columns."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.errors import RequestError, shown, suggest
from coldrank.features.index import KeyIndex
from coldrank.features.respell import Respeller
from coldrank.features.values import MAX_TEXT, MISSING, Array, BadValue, choose, is_missing, to_column
from coldrank.kinds import kind_of
from coldrank.kinds.text import Text
from coldrank.request import Given, Reader, ScoreRequest, values_sent
from coldrank.spec import Column, Spec

MAX_VALUES = 10_000  # of one column's list
_FEW_VALUES = 32  # up to here, comparing with each is quicker than a hash table
_EXACT = 2**53  # a larger key is all but surely the hash of a text
_CATEGORY, _NUMBER = Column(kind="category"), Column(kind="number")


class Condition(Protocol):
    def matches(self, column: Array) -> Array:
        """bool [n]: the rows that pass. A list passes if any of its elements does."""


@dataclass(frozen=True)
class OneOf:
    values: KeyIndex  # keys, or the bits of numbers
    or_missing: bool

    def matches(self, column: Array) -> Array:
        if len(self.values) <= _FEW_VALUES:
            found = np.zeros(column.shape, bool)
            for value in self.values.keys.view(column.dtype):
                found |= column == value
        else:
            found = self.values.find(_bits(column)) >= 0
        return _in_any_place(found) | is_missing(column) if self.or_missing else _in_any_place(found)


@dataclass(frozen=True)
class HasWords:
    phrases: Array  # a column of text, whose rows are the wanted values

    def matches(self, column: Array) -> Array:
        found = np.zeros(len(column), bool)
        for words in np.unique(self.phrases, axis=0):
            rows = np.flatnonzero(is_missing(column) == (words[0] == MISSING))
            for word in words[words != MISSING]:
                rows = rows[_in_any_place(column[rows] == word)]
            found[rows] = True
        return found


@dataclass(frozen=True)
class Between:
    low: float
    high: float

    def matches(self, column: Array) -> Array:
        return _in_any_place((column >= self.low) & (column <= self.high))


def _in_any_place(found: Array) -> Array:
    return found[:, 0] if found.shape[1] == 1 else np.asarray(found.any(axis=1))


def _bits(values: Array) -> Array:
    return (values + 0.0).view(np.int64) if values.dtype.kind == "f" else values  # adding 0 turns -0 into 0


@dataclass(frozen=True)
class Filter:
    conditions: dict[str, Condition]  # by column; an item must meet them all
    excluded: Array  # keys


def attribute_column(raw: list[Any], column: Column, spec: Spec) -> Array:
    """Raw values of a column that is no feature. Long text, such as a description, is known by its beginning."""
    raw = Respeller(spec.data)("", raw)
    if kind_of(column).is_category:
        raw = [value[:MAX_TEXT] if type(value) is str else value for value in raw]
    return to_column(raw, column)


class Filters:
    """For one bundle. Throughout, `source` is that bundle's snapshot with any live changes."""

    def __init__(self, spec: Spec, reader: Reader) -> None:
        self._spec, self._reader, self._features = spec, reader, spec.columns("item")
        self._holds_text: dict[str, bool] = {}

    def read(self, request: ScoreRequest, source: FeatureSnapshot) -> Filter:
        """Raises `RequestError`."""
        conditions = {name: self._condition(name, wanted, source) for name, wanted in (request.where or {}).items()}
        if request.exclude is None or request.exclude == []:
            return Filter(conditions, np.empty(0, np.int64))
        if not self._spec.data.item_id:
            raise RequestError("exclude", "the spec has no item id, so there is nothing to exclude items by")
        return Filter(conditions, self._reader.ids(request.exclude, "exclude").keys)

    def passing(self, request: ScoreRequest, source: FeatureSnapshot, items: Given, rows: Array) -> Array:
        """bool [n], for candidates that the request lists. A value that it gives for one beats the stored one."""
        filter = self.read(request, source)
        passes = KeyIndex(np.unique(filter.excluded)).find(items.keys) < 0
        for name, condition in filter.conditions.items():
            if name in self._features:
                column = source.stored("item", items.keys, rows, [name])[name]
            else:
                column = source.attributes.stored(items.keys, rows, [name])[name]
            if name != self._spec.data.item_id and (sent := values_sent(request.items, name)):
                raw, field = sent
                given = self._column(name, raw, self._kind(name, source), field)
                column = choose(np.array([value is None for value in raw]), column, given)
            passes &= condition.matches(column)
        return passes

    def _kind(self, name: str, source: FeatureSnapshot) -> Column:
        kinds = self._features | source.attributes.kinds
        if name not in kinds:
            raise RequestError(f"where.{name[:200]}", f"the items have no such column{suggest(name, kinds)}")
        return kinds[name]

    def _column(self, name: str, raw: list[Any], column: Column, field: str) -> Array:
        """`field` names a wrong value, by `{name}` and `{at}`."""
        if name in self._features:
            return self._reader.column(name, raw, column, field)
        try:
            return attribute_column(raw, column, self._spec)
        except BadValue as error:
            raise RequestError(field.format(name=name, at=error.position), str(error)) from error

    def _condition(self, name: str, wanted: Any, source: FeatureSnapshot) -> Condition:
        column = self._kind(name, source)
        if kind_of(column).is_vector:
            raise RequestError(f"where.{name}", "is a vector, which is nothing to filter by")
        if isinstance(wanted, dict):
            return self._between(name, wanted, column, source)
        most = _FEW_VALUES if (is_text := column.kind == Text.name) else MAX_VALUES
        if isinstance(wanted, list) and len(wanted) > most:
            raise RequestError(f"where.{name}", f"{len(wanted):,} values are past the limit of {most:,}")
        raw, field = (wanted, "where.{name}[{at}]") if isinstance(wanted, list) else ([wanted], "where.{name}")
        if is_text:
            return HasWords(self._column(name, raw, column, field))
        found = self._column(name, raw, _CATEGORY if kind_of(column).is_list else column, field)
        values = found[~is_missing(found), 0]
        if kind_of(column).is_amount:
            values = np.concatenate([values, _as_float32(values)])
        return OneOf(KeyIndex(np.unique(_bits(values))), bool(is_missing(found).any()))

    def _between(self, name: str, ends: dict[Any, Any], column: Column, source: FeatureSnapshot) -> Between:
        kind, limit = kind_of(column), _EXACT if kind_of(column).keyed else math.inf
        if not ends.keys() <= {"min", "max"} or all(end is None for end in ends.values()):
            raise RequestError(f"where.{name}", f"expected a value, a list, or min and max, got {shown(ends)}")
        if kind.keyed and self._has_text(name, source):
            raise RequestError(f"where.{name}", "this column holds text, and min and max are for numbers and times")
        bounds = {"min": -limit, "max": limit}
        for end, narrowest, widest in (("min", max, min), ("max", min, max)):
            if (value := ends.get(end)) is not None:
                found = self._column(name, [value], _NUMBER if kind.keyed else column, "where.{name}." + end)[0]
                if isinstance(value, bool) or np.isnan(found[0]):
                    raise RequestError(f"where.{name}.{end}", f"expected a number or a time, got {shown(value)}")
                bound = widest(found[0], _as_float32(found)[0]) if kind.is_amount else found[0]
                bounds[end] = narrowest(bounds[end], float(bound))
        return Between(bounds["min"], bounds["max"])

    def _has_text(self, name: str, source: FeatureSnapshot) -> bool:
        if name not in self._holds_text:
            keys = (source.items.columns | source.attributes.table.columns).get(name, source.items.index.keys)
            self._holds_text[name] = bool(((keys > _EXACT) | ((keys < -_EXACT) & (keys != MISSING))).any())
        return self._holds_text[name]


def _as_float32(numbers: Array) -> Array:
    """The numbers as a file of float32 holds them, so that 0.85 finds a price that was stored as 0.85000002.

    One with more digits than a float32 has stays as it is.
    """
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32)
    return np.where((narrow.astype(str).astype(np.float64) == numbers) & (np.abs(numbers) < 2**24), narrow, numbers)
