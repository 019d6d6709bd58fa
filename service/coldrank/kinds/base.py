"""What a kind of column must say and do, and the registry of kinds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from coldrank.kinds.columns import MISSING, Array, BadValue, Values, with_width

RawForm = Literal["code", "number", "list", "time", "text", "vector"]
COMMON = 5  # rows of a sample that must share a value before a made-up user may have it


class Options(Protocol):
    """A column of the spec, whose fields `spec.Column` explains."""

    @property
    def kind(self) -> str: ...
    @property
    def separator(self) -> str: ...
    @property
    def max_length(self) -> int | None: ...
    @property
    def padding(self) -> int | str | None: ...
    @property
    def missing(self) -> tuple[str, ...]: ...
    @property
    def length(self) -> int | None: ...
    @property
    def components(self) -> int | None: ...
    @property
    def exact_accents(self) -> bool: ...


class Fitted(NamedTuple):
    """What a model keeps of a column's training values."""

    width: int = 1  # the values of a row that it reads
    scale: tuple[float, ...] = ()  # whatever the kind needs to encode them, such as a number's quantiles


class OddValues(NamedTuple):
    """Raw values that a client may send. Export checks that a model's graphs score each as torch does."""

    empty: Any
    unseen: Any
    huge: Any
    tiny: Any


class Tokens(ABC):
    """Turns all of a side's columns of one kind into tokens at once: rows of the embedding table, each with a weight.

    The first tokens are one per column, in order. Each is the column's missing row, or else a later row.
    """

    rows: int  # of the table that these columns take, from `first_row` on
    owners: list[int]  # per token: its column
    missing_rows: Array  # per column

    @abstractmethod
    def __init__(self, fitted: Sequence[Fitted], first_row: int) -> None: ...

    @abstractmethod
    def encode(self, columns: list[Array], ids: Array, weights: Array) -> None:
        """Fills `ids` and `weights`, both [n, tokens]. The weights start at 1."""


class ColumnKind(ABC):
    """All that depends on a column's kind. `kind_of(column)` gives the instance for a column of a spec.

    A reader of files hands `to_column` an Arrow array, with null for no value. `raw_form` says what it does first:

    - "code": it may cast text that is all integers, and undo a spreadsheet's `1,234`;
    - "number": it settles the decimal mark, and turns `NA` and its like into null;
    - "list": it passes text or Arrow lists as they are;
    - "vector": likewise, with a list's numbers as floats. Only these two forms may hold lists;
    - "time": it reads the times as the file writes them, and passes timestamps;
    - "text": it passes the values as they are.

    When `to_column` raises `BadValue`, the reader names the file and the row, and adds `advice`. `init` starts from
    `recognised(values)`, and may refine a category, a number or a list by what the text and the name look like.
    """

    name: ClassVar[str]  # as a spec writes it
    option_names: ClassVar[tuple[str, ...]] = ()  # the fields of `spec.Column` that apply
    raw_form: ClassVar[RawForm] = "text"
    advice: ClassVar[str] = "Export the column again"
    odd_values: OddValues
    # A kind whose columns hold numbers says how they become tokens. Keys are looked up in the vocabulary instead.
    tokens: ClassVar[type[Tokens] | None] = None

    def __init__(self, options: Options) -> None:
        self.options = options

    @property
    def keyed(self) -> bool:
        """Whether the columns hold keys, which a match, a counter and a history need."""
        return self.tokens is None

    @property
    def is_list(self) -> bool:
        return self.raw_form == "list"

    @property
    def is_amount(self) -> bool:
        """Whether a row holds one number, whose size matters."""
        return self.raw_form == "number"

    @property
    def is_vector(self) -> bool:
        return self.raw_form == "vector"

    @property
    def is_category(self) -> bool:
        """Whether a row holds one key."""
        return self.keyed and not self.is_list

    @property
    def missing(self) -> float:
        return MISSING if self.tokens is None else np.nan

    @classmethod
    def recognises(cls, values: pa.Array) -> bool:
        """Whether some of a file's values, typed as the file has them (in CSV, as text), are of this kind."""
        return False

    @abstractmethod
    def parse(self, values: Values) -> Array:
        """Python values as a column [n, width]. None is missing. Raises `BadValue`."""

    def parse_arrow(self, values: pa.Array) -> Array:
        """As `parse`, which sees each distinct value once."""
        if pa.types.is_dictionary(values.type):
            return self.parse_arrow(values.dictionary_decode())
        if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
            return self.parse(values.to_pylist())
        if not isinstance(values, pa.lib.IntegerArray | pa.FloatingPointArray | pa.BooleanArray):
            values = values.cast(pa.large_string())
        encoded = values.dictionary_encode(null_encoding="encode")
        rows = encoded.indices.to_numpy()
        try:
            return np.asarray(self.parse(encoded.dictionary.to_pylist()).take(rows, axis=0))
        except BadValue as error:
            raise BadValue(str(error), int(np.argmax(rows == error.position))) from error

    def parse_plain(self, value: Any) -> float | None:
        """A shortcut for one user's request: the one key or number of a value, or None to leave it to `parse`."""
        return None

    def elements(self, value: Any) -> Sequence[Any]:
        """The parts of a raw value that each become a key."""
        return (value,)

    def fit(self, batches: Iterable[Array], rows: int) -> Fitted:
        """`batches` is the column of the `rows` training rows. It is read from disk only if it is iterated."""
        return Fitted()

    def keys(self, column: Array, fitted: Fitted) -> Array:
        """int64 [n, width]: what the vocabulary and the crosses read. By default, only equal values share a key."""
        column = with_width(column, fitted.width)
        return column if self.tokens is None else np.where(np.isnan(column), MISSING, (column + 0.0).view(np.int64))

    @abstractmethod
    def to_json(self, cell: list[Any], spell: Callable[[int], Any]) -> Any:
        """One row of a column as a client would send it, or None if it is missing. `spell` gives a key's value."""

    def made_up(self, values: list[Any], fitted: Fitted, random: np.random.Generator) -> list[Any]:
        """As many JSON values as some real users have, which are like theirs but tell nothing about any one of them."""
        return drawn(common(values), len(values), random)


def common(values: list[Any]) -> list[Any]:
    """The values without the rare ones, which could point to one person."""
    counts = Counter(map(repr, values))
    return [value for value in values if counts[repr(value)] >= COMMON]


def drawn(pool: Sequence[Any], count: int, random: np.random.Generator) -> list[Any]:
    return [pool[at] for at in random.integers(len(pool), size=count)] if pool else [None] * count


KINDS: dict[str, type[ColumnKind]] = {}


def register(kind: type[ColumnKind]) -> type[ColumnKind]:
    KINDS[kind.name] = kind
    return kind


def kind_of(column: Options) -> ColumnKind:
    return KINDS[column.kind](column)


def recognised(values: pa.Array) -> str:
    """The name of the last registered kind that recognises the values. A category, the first, takes any."""
    return next(name for name, kind in reversed(KINDS.items()) if kind.recognises(values))
