"""A scoring request: its shape, and its raw values as columns."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from itertools import chain
from typing import Annotated, Any, Literal, Self

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from coldrank.arrays import listed
from coldrank.column_text import ColumnText, TextReader, scan_columns
from coldrank.errors import RequestError, problems, shown, suggest
from coldrank.events.times import microseconds
from coldrank.features.bags import BagEncoder
from coldrank.features.respell import Respeller
from coldrank.features.values import MISSING, Array, BadValue, Columns, choose, is_missing, take, to_column
from coldrank.ids import Ids, scan_ids
from coldrank.kinds import kind_of
from coldrank.not_finite import field_not_finite
from coldrank.spec import COLUMN_SECTIONS, Column, Csv, Section, Spec

MAX_CANDIDATES = 100_000
MAX_VECTOR_NUMBERS = 1 << 24  # of one column of a body, counting the rows that leave their vector out
Id = int | str
Items = list[Id] | list[dict[str, Any]] | dict[str, list[Any]] | Literal["all"]
Sent = Sequence[Any] | Array  # one column of a request. Only `Ranker` is given arrays
_NO_ID = np.full(1, MISSING)
_HOMES = {
    "user": "belongs under 'user'",
    "context": "belongs under 'context'",
    "candidate": "is a candidate's value, which is sent under 'items' with each request, and never stored",
    "item": "belongs under 'items'",
}
_YEAR = 365 * 86_400 * 10**6  # microseconds
_YEARS_AWAY = 10  # how far the time of a request may lie before the end of the training log, or after today


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def of(cls, document: Any) -> Self:
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            field, problem = problems(error)[0]
            raise RequestError(field[:200] or "body", problem) from error

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.of(parse_json(body))


class ScoreRequest(Body):
    """Keys inside `user`, `context` and `items` are the spec's column names. Values are raw, as in the log."""

    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None
    items: SkipValidation[Items] = Field(
        description='A list of ids, a list of objects, an object of columns, or "all" for the whole catalog'
    )
    top_k: int | None = Field(None, ge=1, description="Return only the best k, best first")
    bids: Annotated[list[Annotated[float, Field(ge=0)]], Field(fail_fast=True)] | None = Field(
        None, description="One per item; ranks by score x bid"
    )
    rank_by: SkipValidation[dict[Literal["sum", "product"], dict[str, float]] | None] = Field(
        None, description="A weight or an exponent by label. By default, items are ranked by the main label"
    )
    where: dict[str, Any] | None = Field(
        None, description="By item column: a value, a list of values, or an object with `min`, `max` or both"
    )
    exclude: SkipValidation[list[Id] | None] = Field(None, description="The ids of items to leave out")
    time: SkipValidation[str | float | None] = Field(
        None, description="The moment to score for: ISO 8601, or a count since 1970. By default, the newest event's"
    )
    timeout_ms: float | None = Field(None, gt=0, description="Refuse the request if it cannot be answered in time")
    explain: bool = Field(False, description="Also return the values that were scored. It takes the write token")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """A list of plain ids becomes `Ids`, and a column of plain values `ColumnText`.

        A request with a fault is read again whole, for the exact message.
        """
        if scanned := scan_ids(body, MAX_CANDIDATES):
            with suppress(RequestError):
                request = super().parse(scanned[1])
                request.items = scanned[0]  # type: ignore[assignment]
                return request
        elif found := scan_columns(body):
            with suppress(RequestError):
                request = super().parse(found[1])
                items: Any = request.items  # of a name that comes twice, the last counts
                items |= {name.decode(): column for name, column in found[0] if items[name.decode()] == []}
                return request
        return super().parse(body)

    @property
    def is_for_all(self) -> bool:
        return isinstance(self.items, str) and self.items == "all"

    @property
    def is_filtered(self) -> bool:
        return bool(self.where) or self.exclude is not None

    def size(self) -> int:
        """The number of candidates that it lists, as far as that shows before the items are checked."""
        items: Any = next(iter(self.items.values()), None) if isinstance(self.items, dict) else self.items
        return len(items) if _is_column(items) else 0


def _is_column(values: Any) -> bool:
    return isinstance(values, list | Ids | ColumnText) or (isinstance(values, np.ndarray) and values.ndim > 0)


def parse_json(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if field := field_not_finite(body):
            raise RequestError(field[:200], "expected a finite number") from error
        raise RequestError("body", f"is not valid JSON: {error}") from error


def values_sent(items: Any, name: str) -> tuple[list[Any], str] | None:
    """One column of a request's checked `items`, if they have it, and how to name a value by `{name}` and `{at}`."""
    if isinstance(items, dict):
        return (listed(items[name]), "items.{name}[{at}]") if name in items else None
    if isinstance(items, list) and items and isinstance(items[0], dict) and any(name in item for item in items):
        return [item.get(name) for item in items], "items[{at}].{name}"
    return None


def read_time(value: Any, csv: Csv, trained_to: int | None) -> int:
    """In microseconds. One far from both today and the training log has the wrong unit, or is an unset clock's."""
    if isinstance(value, bool | list | dict):
        raise RequestError("time", f"expected ISO 8601 text or a count since 1970, got {shown(value)}")
    try:
        moment = microseconds(value, csv)
    except (ValueError, OverflowError) as error:
        raise RequestError("time", str(error)) from error
    now = time.time_ns() // 1000
    earliest, latest = sorted((now, now if trained_to is None else trained_to))
    if not (0 if trained_to is None else earliest - _YEARS_AWAY * _YEAR) <= moment <= latest + _YEARS_AWAY * _YEAR:
        problem = f"over {_YEARS_AWAY} years from both today and the training log; check its unit and the clock"
        raise RequestError("time", f"reads as {np.datetime64(moment // 10**6, 's')}Z, {problem}")
    return moment


@dataclass(slots=True)
class Given:
    """The users or items that a request names, and the values that it gives for them."""

    ids: Sent  # as sent; positions, if the spec has no id
    keys: Array  # int64 [n]
    columns: Columns
    gaps: dict[str, Array]  # bool [n], for the columns that are null in some rows
    candidate: Columns = dataclass_field(default_factory=dict)  # values that belong to this request, and to no table

    def over(self, stored: Columns) -> Columns:
        """The given values, and the stored ones wherever none was given."""
        return stored | {
            name: choose(self.gaps[name], stored[name], column) if name in self.gaps and name in stored else column
            for name, column in self.columns.items()
        }

    def at(self, positions: Array | slice) -> "Given":
        """Some of them, without their ids."""
        columns, gaps, candidate = (take(each, positions) for each in (self.columns, self.gaps, self.candidate))
        return Given((), self.keys[positions], columns, gaps, candidate)


class Reader:
    """Checks raw values against the spec, and turns those of the columns in `wanted` into arrays."""

    def __init__(
        self, spec: Spec, wanted: Iterable[str], digits: dict[str, int], bags: Iterable[BagEncoder] = ()
    ) -> None:
        data = spec.data
        self._respell = Respeller(data, bags)
        self._homes = {name: section for section in COLUMN_SECTIONS for name in spec.inputs(section)}
        # What an object of each kind may hold. A candidate is an item, with the values of one request.
        self._columns = {"user": spec.inputs("user"), "item": spec.inputs("item")}
        self._columns["candidate"] = spec.inputs("item", "candidate")
        self._ids = {"user": data.user_id, "item": data.item_id, "candidate": data.item_id}
        self._wanted, self._digits = set(wanted), digits
        self._candidate = {name: column for name, column in spec.inputs("candidate").items() if name in self._wanted}
        self._from_text = TextReader(spec, {name: c for name, c in self._candidate.items() if name not in digits})
        plain = self._wanted - digits.keys() | {data.user_id}
        self._shared = spec.inputs("user", "context")  # what is the same for all the candidates of a request
        self._plain = {name: kind_of(column) for name, column in self._shared.items() if name in plain}
        self._ignored = {
            *data.ignore,
            *data.outcomes,
            data.label,
            data.request_id,
            data.time,
            spec.train.teacher_column,
        }

    def user(self, user: dict[str, Any] | None, context: dict[str, Any] | None) -> Given:
        """A column may come in either of the two, whichever the spec has it under."""
        if not context:
            return self._one_row(user or {}, "user")
        user = user or {}
        row = user | context
        if len(row) < len(user) + len(context):
            row |= {name: self._agreed(name, user[name], context[name]) for name in user if name in context}
        try:
            return self._one_row(row, "context")
        except RequestError:
            self._one_row(user, "user")  # so that a fault in `user` is named as one
            raise

    def _agreed(self, name: str, in_user: Any, in_context: Any) -> Any:
        """The value of a column that was sent twice. A null is no value, and two spellings of one value agree."""
        if in_user is None or in_context is None or name not in self._shared:
            return in_context if in_user is None else in_user
        first, second = (
            self.column(name, [value], self._shared[name], field + ".{name}")
            for field, value in (("user", in_user), ("context", in_context))
        )
        if not np.array_equal(first, second, equal_nan=True):
            problem = f"is {shown(in_context)} here and {shown(in_user)} in `user`; send it in one of the two"
            raise RequestError(f"context.{name}", problem)
        return in_user

    def _one_row(self, row: dict[str, Any], field: str) -> Given:
        """Plain values share two arrays, which costs a tenth of an array each. `_read` gets all the others."""
        plain, id_column = self._plain, self._ids["user"]
        keys: dict[str, float] = {}
        numbers: dict[str, float] = {}
        others = {}
        for name, value in row.items():
            kind = plain.get(name)
            if kind and (parsed := kind.parse_plain(value)) is not None and self._respell.keeps(name, value):
                (numbers if kind.tokens else keys)[name] = parsed
            else:
                others[name] = [value]
        given = Given(range(1), _NO_ID, {}, {})
        if others:
            given = self._read(self._shared, id_column, others, 1, field + ".{name}")
        for values, dtype in ((keys, np.int64), (numbers, np.float64)):
            if values:
                given.columns.update(zip(values, np.array([*values.values()], dtype).reshape(-1, 1, 1), strict=True))
        if id_column in keys:
            given.keys = given.columns[id_column][0]
        return given

    def items(self, items: Any, limit: int = MAX_CANDIDATES) -> Given:
        id_column = self._ids["item"]
        if isinstance(items, dict):
            count = _common_length(items, id_column)
        elif _is_column(items):
            count = len(items)
        else:
            raise RequestError("items", f'expected a list, an object of columns or "all", got {shown(items)}')
        if count > limit:
            raise RequestError("items", f"{count:,} candidates are past the limit of {limit:,}")
        if isinstance(items, dict):
            return self._identified("candidate", items, count, "items.{name}[{at}]")
        if isinstance(items, list) and (not items or isinstance(items[0], dict)):
            return self.rows("candidate", items, "items")
        if not id_column:
            raise RequestError("items", "the spec has no item id, so send a list of objects or an object of columns")
        if isinstance(items, Ids):
            return Given(items, items.keys, {}, {})
        return self.ids(items, "items", limit)

    def ids(self, ids: Any, field: str, limit: int = MAX_CANDIDATES) -> Given:
        """A list of items' ids."""
        if not _is_column(ids):
            raise RequestError(field, f"expected a list of ids, got {shown(ids)}")
        if len(ids) > limit:
            raise RequestError(field, f"{len(ids):,} ids are past the limit of {limit:,}")
        return self._identified("item", {self._ids["item"] or "": ids}, len(ids), field + "[{at}]")

    def rows(self, section: Section, rows: list[Any], field: str) -> Given:
        """A list of objects, each with its id."""
        if not {dict}.issuperset(map(type, rows)):
            at = next(at for at, row in enumerate(rows) if type(row) is not dict)
            raise RequestError(f"{field}[{at}]", f"expected an object like the others, got {shown(rows[at])}")
        where = field + "[{at}].{name}"
        names = dict.fromkeys(chain.from_iterable(rows))
        for name in names:
            if name not in self._columns[section] and name not in self._ignored:
                at = next(at for at, row in enumerate(rows) if name in row)
                raise self._unknown(self._columns[section], name, where, at)
        return self._identified(section, {name: [row.get(name) for row in rows] for name in names}, len(rows), where)

    def _identified(self, section: Section, values: Mapping[str, Sent], count: int, where: str) -> Given:
        given = self._read(self._columns[section], self._ids[section], values, count, where)
        if (name := self._ids[section]) and count and given.keys.min() == MISSING:
            at = int(given.keys.argmin())
            raise RequestError(where.format(name=name, at=at), "an id is required, and may not be null or empty")
        for name in self._candidate.keys() & given.columns.keys():
            given.candidate[name] = given.columns.pop(name)
            given.gaps.pop(name, None)
        return given

    def _read(
        self, known: dict[str, Column], id_column: str | None, values: Mapping[str, Sent], count: int, where: str
    ) -> Given:
        given = Given(range(count), np.full(count, MISSING), {}, {})
        for name, sent in values.items():
            if name not in known:
                if name not in self._ignored:
                    raise self._unknown(known, name, where.removesuffix("[{at}]"), 0)
            elif isinstance(sent, ColumnText) and name == id_column and (ids := sent.as_ids()):
                given.ids, given.keys = ids, ids.keys
            elif isinstance(sent, ColumnText) and (read := self._from_text(name, sent)) is not None:
                given.columns[name] = read
            elif isinstance(sent, np.ndarray) and self._needs_no_look(name, sent, known[name]):
                column = self._encode(name, sent, known[name], where)
                if name == id_column:
                    given.ids, given.keys = sent, column[:, 0]
                elif name in self._wanted:
                    given.columns[name] = column
                    given.gaps |= {name: gaps} if (gaps := is_missing(column)).any() else {}
            elif name == id_column:
                given.ids, given.keys = sent, self.column(name, raw := listed(sent), known[name], where)[:, 0]
                _refuse_flags(raw, given.keys, name, where)
            elif name in self._wanted:
                raw = self._respell(name, listed(sent))
                given.columns[name] = column = self._encode(name, raw, known[name], where)
                # A long list is slow to search, and `None in raw` would compare the numbers of a numpy vector.
                if (count < 100 or is_missing(column).any()) and any(value is None for value in raw):
                    given.gaps[name] = np.array([value is None for value in raw])
        return given

    def _needs_no_look(self, name: str, values: Array, column: Column) -> bool:
        """Whether an array holds numbers that each mean just what they say, so that it is read as a whole."""
        is_plain = type(values) is np.ndarray and values.ndim == 1 and name not in self._digits
        return (
            is_plain
            and values.dtype.kind in ("iuf" if kind_of(column).is_amount else "iu")
            and self._respell.skips(name)
        )

    def column(self, name: str, raw: list[Any], column: Column, where: str) -> Array:
        """Raw values of one of the spec's columns. `where` names a wrong one, by `{name}` and `{at}`."""
        return self._encode(name, self._respell(name, raw), column, where)

    def _encode(self, name: str, raw: Sent, column: Column, where: str) -> Array:
        try:
            check_room(raw, column)
            return read_column(raw, column, self._digits.get(name, 0))
        except BadValue as error:
            raise RequestError(where.format(name=name, at=error.position), str(error)) from error

    def _unknown(self, known: dict[str, Column], name: Any, where: str, at: int) -> RequestError:
        home, hint = self._homes.get(name), suggest(str(name), known)
        problem = f"this column {_HOMES[home]}" if home else f"the spec has no such column{hint}"
        return RequestError(where.format(name=str(name)[:200], at=at), problem)


def read_column(raw: Sent, column: Column, digits: int) -> Array:
    """With `digits`, the column holds zero-padded codes, and an integer gets its zeros back."""
    if digits:
        raw = [str(value).zfill(digits) if type(value) is int else value for value in raw]
    return to_column(raw, column)


def check_room(raw: Sent, column: Column) -> None:
    """A column of vectors takes room for every row, so a short body could fill the memory. Raises `BadValue`."""
    if column.length and len(raw) > (most := MAX_VECTOR_NUMBERS // column.length):
        raise BadValue(f"with vectors of {column.length:,} numbers, send at most {most:,} rows at a time", most)


def _refuse_flags(ids: list[Any], keys: Array, name: str, where: str) -> None:
    """As a feature's value, true is 1. As an id it is a mistake."""
    for at in (keys.view(np.uint64) <= 1).nonzero()[0].tolist():
        if isinstance(ids[at], bool):
            raise RequestError(where.format(name=name, at=at), f"expected an id, got {shown(ids[at])}")


def _common_length(columns: dict[str, Any], id_column: str | None) -> int:
    """The ids say how many items there are, or else the first column does."""
    count = len(ids) if _is_column(ids := columns.get(id_column or "", ())) else None
    for name, values in columns.items():
        if not _is_column(values):
            raise RequestError(f"items.{name}"[:200], f"expected a list with one value per item, got {shown(values)}")
        if count is not None and len(values) != count:
            raise RequestError(f"items.{name}"[:200], f"has {len(values)} values for {count} items")
        count = len(values)
    return count or 0
