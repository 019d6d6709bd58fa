"""The plan of the pair stage: what `pair.onnx` computes, as the few steps that the native engine knows.

A step yields `width` float32 columns for each candidate, and reads tensors by name and earlier steps by number.
A tensor is an input of the graph or one of its constants, so a plan holds no weights.
"""

from typing import Annotated, Literal

from pydantic import Field

from coldrank.spec import Strict

Index = Annotated[int, Field(ge=0, lt=2**31)]
Unary = Literal["abs", "log", "relu", "sigmoid"]
Binary = Literal["add", "sub", "mul", "div", "min", "max"]


class _Step(Strict):
    width: Index


class Read(_Step):
    """An input of the graph: the user's one row, the candidate's row of an item table, or its own dense values."""

    operation: Literal["read"] = "read"
    tensor: str


class Constant(_Step):
    """A constant of the graph, flattened and multiplied by `scales` if it is stored as integers, or else one number."""

    operation: Literal["constant"] = "constant"
    value: str | float
    scales: tuple[str, ...] = ()


class Lookup(_Step):
    """The crosses' embeddings, side by side. Per token, with code = the user's code + the item's, it is the row
    min(|slots[code % len(slots)] + code|, last) of the table.

    Without `user_codes`, `item_codes` has a row for each candidate, and holds the whole codes."""

    operation: Literal["lookup"] = "lookup"
    user_codes: str | None
    item_codes: str
    slots: str
    table: str


class Keys(Strict):
    tensor: str
    start: Index
    count: Index


class Overlap(_Step):
    """How many pairs of one of the user's keys and one of the item's are equal."""

    operation: Literal["overlap"] = "overlap"
    user: Keys
    item: Keys


class Present(_Step):
    """How many of the user's keys are not missing."""

    operation: Literal["present"] = "present"
    user: Keys


class Columns(_Step):
    """Slices, concatenations and sums of columns. It starts at zero, and each move adds a run of columns to it.

    A move is (step, first column in that step, first column in the result, number of columns).
    """

    operation: Literal["columns"] = "columns"
    moves: tuple[tuple[Index, Index, Index, Index], ...]


class Dense(_Step):
    """source @ weights + the addends, and then perhaps a ReLU. A bias is an addend."""

    operation: Literal["dense"] = "dense"
    source: Index
    weights: str
    transposed: bool = False
    scales: tuple[str, ...] = ()  # per output column, for weights that are stored as integers
    addends: tuple[Index, ...] = ()
    relu: bool = False


class Arithmetic(_Step):
    """A function of each column, or the dot product of two steps."""

    operation: Literal[Unary, Binary, "dot"]
    operands: tuple[Index, ...]


Step = Read | Constant | Lookup | Overlap | Present | Columns | Dense | Arithmetic


class Plan(Strict):
    version: Literal[1] = 1
    steps: tuple[Annotated[Step, Field(discriminator="operation")], ...]
    outputs: dict[str, Index]  # by the name of the graph's output
