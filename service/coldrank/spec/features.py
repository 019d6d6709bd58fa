"""The `features` section: raw columns, and the features derived from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_serializer, model_validator

from coldrank.errors import shown
from coldrank.kinds import KINDS
from coldrank.kinds.vector import MAX_LENGTH, MIN_LENGTH
from coldrank.spec.base import Strict
from coldrank.spec.durations import Duration

Section = Literal["user", "context", "candidate", "item", "cross"]
COLUMN_SECTIONS: tuple[Section, ...] = ("user", "context", "candidate", "item")  # those that hold raw columns
SECTIONS: tuple[Section, ...] = (*COLUMN_SECTIONS, "cross")
_TAGS = ("combine", "match", "counter", "history", "related", "since", "clock", "similarity")


class Column(Strict):
    """A raw column, written as its bare kind or as a mapping with options."""

    kind: str  # the name of a registered `ColumnKind`
    separator: str = Field("|", min_length=1, description="Between the values of a list that is written as text")
    max_length: int | None = Field(None, ge=1, le=1024, description="Values of a list, or words, that the model reads")
    padding: int | Annotated[str, Field(max_length=64)] | None = Field(None, description="What fills up a list")
    missing: tuple[str, ...] = Field((), description="Texts that stand for no number")
    hash_buckets: int | None = Field(None, ge=2, le=2**30, description="Embeddings that the values share by hash")
    length: int | None = Field(None, ge=MIN_LENGTH, le=MAX_LENGTH, description="Of a vector; by default the files'")
    components: int | None = Field(None, ge=1, le=512, description="Principal components of a vector that are read")

    @property
    def exact_accents(self) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _from_bare_kind(cls, value: Any) -> Any:
        value = {"kind": value} if isinstance(value, str) else value
        kind = value.get("kind") if isinstance(value, dict) else getattr(value, "kind", None)
        if kind not in list(KINDS):
            *others, last = KINDS
            raise ValueError(
                f"expected {', '.join(others)} or {last}, or a mapping with one of the keys kind, "
                f"{', '.join(_TAGS)}, got {shown(kind or value)}"
            )
        return value

    @model_validator(mode="after")
    def _options_fit_the_kind(self) -> Self:
        if misplaced := [option for option in self._options() if option not in KINDS[self.kind].option_names]:
            raise ValueError(f"{misplaced[0]} does not apply to a {self.kind}")
        return self

    @model_serializer
    def _shortest(self) -> str | dict[str, Any]:
        return {"kind": self.kind, **self._options()} if self._options() else self.kind

    def _options(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "kind" and value != Column.model_fields[key].default}


class ExactColumn(Column):
    """A column of a spec that has `data.exact_accents`."""

    @property
    def exact_accents(self) -> bool:
        return True


class Combine(Strict):
    """An embedding for each frequent tuple of values."""

    combine: tuple[str, ...] = Field(min_length=2, max_length=4)


class Match(Strict):
    """How much two categories or lists overlap."""

    match: tuple[str, str]


class Similarity(Strict):
    """How alike an item's vector is to the user's or the context's, or to those of the items in a history."""

    similarity: tuple[str, str]


class Counter(Strict):
    """Clicks and views of a value, or a tuple of values, strictly before the event.

    With `half_lives` they fade, and come with the time since the first event, the last one and the last click.
    """

    counter: tuple[str, ...] = Field(min_length=1, max_length=4)
    half_lives: tuple[Duration, ...] = Field((), max_length=8)


class History(Strict):
    """An item column's values on the user's latest positive events, newest first."""

    history: str
    length: int = Field(20, ge=1, le=1024)


class Related(Strict):
    """How often the candidate's value goes together with the values on the user's latest positive events."""

    related: str
    length: int = Field(50, ge=1, le=1024, description="Distinct values that are kept per user")
    half_lives: tuple[Duration, ...] = Field(("1d", "30d"), min_length=1, max_length=4)


class Since(Strict):
    """The time that has passed since the one in a column, such as an item's age."""

    since: str


class Clock(Strict):
    """The hour of the day or the day of the week, in UTC."""

    clock: Literal["hour", "weekday"]


def _tag(value: Any) -> str:
    keys = value if isinstance(value, dict) else getattr(type(value), "model_fields", ())
    return next((tag for tag in _TAGS if tag in keys), "column")


Feature = Annotated[
    Annotated[Column, Tag("column")]
    | Annotated[Combine, Tag("combine")]
    | Annotated[Match, Tag("match")]
    | Annotated[Similarity, Tag("similarity")]
    | Annotated[Counter, Tag("counter")]
    | Annotated[History, Tag("history")]
    | Annotated[Related, Tag("related")]
    | Annotated[Since, Tag("since")]
    | Annotated[Clock, Tag("clock")],
    Discriminator(_tag),
]


def operands(feature: Feature) -> tuple[str, ...]:
    """The names that a feature is derived from; nothing for a column, a history or a clock."""
    match feature:
        case Combine(combine=names) | Match(match=names) | Similarity(similarity=names) | Counter(counter=names):
            return names
        case Related(related=name) | Since(since=name):
            return (name,)
    return ()


def is_timed(feature: Feature) -> bool:
    """Whether its values depend on the moment that they are read at."""
    return isinstance(feature, Related | Since | Clock) or (isinstance(feature, Counter) and bool(feature.half_lives))


class Features(Strict):
    user: dict[str, Feature] = {}  # noqa: RUF012
    context: dict[str, Feature] = {}  # noqa: RUF012
    candidate: dict[str, Feature] = {}  # noqa: RUF012
    item: dict[str, Feature] = {}  # noqa: RUF012
    cross: dict[str, Feature] = {}  # noqa: RUF012

    def placed(self) -> list[tuple[Section, str, Feature]]:
        return [(section, name, each) for section in SECTIONS for name, each in getattr(self, section).items()]
