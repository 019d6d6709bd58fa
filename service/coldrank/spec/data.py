"""The `data` section: where the files are and which columns play a role."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer

from coldrank.spec.base import Strict

Role = Literal["train", "valid", "test", "users", "items"]
Mark = Literal[".", ","]
TimeUnit = Literal["s", "ms", "us", "ns"]
# YAML's plain text, like a shell's, leaves the escape of a tab as it is.
_TAB = BeforeValidator(lambda value: value.replace(r"\t", "\t") if isinstance(value, str) else value)
Delimiter = Annotated[str, Field(min_length=1, max_length=4), _TAB]
MAX_LABELS = 16
# One label is written as its name, and none as null.
Labels = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str) and value else value or ()),
    PlainSerializer(lambda names: list(names) if len(names) > 1 else next(iter(names), None)),
]


def _paths(value: object) -> object:
    paths = value if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise ValueError("expected the path of a file, a folder or a glob, or a list of such paths")
    return value


class Objective(Strict):
    """How a label after the first is predicted."""

    kind: Literal["binary", "number"] = "binary"
    after: str | None = Field(None, description="An earlier binary label, without which this one is always 0")


class Format(Strict):
    """How the files of one log or table are written. `init` guesses it; what is left open is guessed before reading."""

    delimiter: Delimiter | None = None
    escape: str | None = Field(default=None, min_length=1, max_length=1, description="Before a quote in a quoted field")
    names: tuple[str, ...] | None = Field(default=None, min_length=1, description="The columns, if there is no header")
    skip: int | None = Field(default=None, ge=0, description="Lines above the table, such as a title")
    numeric: tuple[str, ...] | None = Field(default=None, description="Categories whose text is numbers, so NA is none")
    decimal: dict[str, Mark] = Field(default={}, description="The decimal mark, by column")
    day_first: bool | None = None
    time_unit: TimeUnit | None = None


class Csv(Strict):
    """What the user says about all the files."""

    delimiter: Delimiter | None = None
    quote: str = Field(default='"', max_length=1, description="Empty when quotation marks are ordinary characters")
    encoding: str = "utf-8"
    header: bool = Field(default=True, description="Without one, a log's columns are column0, column1 and so on")
    names: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="The columns of a log that has no header"
    )
    decimal: Mark | None = None
    missing: tuple[str, ...] = Field(default=(), description="Text that stands for no value, in any column")
    day_first: bool | None = Field(default=None, description="Whether 01/02/2024 is the first of February")
    time_format: str | None = Field(default=None, description="A strptime pattern for the time column")
    time_unit: TimeUnit | None = Field(
        default=None, description="Of a time that is a number. By default, the size of each number tells"
    )

    def blanks(self) -> list[str]:
        """`missing`, with each whole number also as a column of decimals has it."""
        whole = (found[1] for text in self.missing if (found := re.fullmatch(r"(-?\d+)(\.0+)?", text)))
        return [*self.missing, *(number + ending for number in whole for ending in ("", ".0"))]


class Data(Strict):
    model_config = ConfigDict(serialize_by_alias=True)

    train: Annotated[str | tuple[str, ...], BeforeValidator(_paths)] = Field(description="One path, or a list of them")
    valid: str | None = None
    test: str | None = None
    users: str | None = None
    items: str | None = None
    user_id: str | None = None
    item_id: str | None = None
    request_id: str | None = Field(None, description="Rows that share it were shown together. It is no feature")
    labels: Labels = Field(
        (), alias="label", max_length=MAX_LABELS, description="The first is the main one. Without any, all are positive"
    )
    objectives: dict[str, Objective] = {}  # noqa: RUF012
    position: str | None = Field(None, description="The slot that a row was shown in. It is no feature")
    time: str | None = None
    ignore: tuple[str, ...] = ()
    negative_rate: float = Field(1.0, gt=0, le=1, description="Share of the negatives that the log kept")
    exact_accents: bool = Field(False, description="Marks a stored model whose keys tell the two forms of é apart")
    csv: Csv = Csv()
    formats: dict[Role, Format] = {}  # noqa: RUF012

    @property
    def train_paths(self) -> tuple[str, ...]:
        return (self.train,) if isinstance(self.train, str) else self.train

    @property
    def label(self) -> str | None:
        """The main label, which is binary. Counters and histories follow it, and `scores` are its probabilities."""
        return self.labels[0] if self.labels else None

    @property
    def further_labels(self) -> dict[str, Objective]:
        return {name: self.objectives.get(name, Objective()) for name in self.labels[1:]}

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The columns, besides the main label, that are known only after ranking."""
        return (*self.labels[1:], *filter(None, [self.position]))
