"""What a bundle declares about the tensors of its graphs."""

from collections.abc import Iterable, Mapping
from typing import Literal, Self

import onnx

from coldrank.spec import Side, Strict

ROWS = "pair_rows"  # an input of the pair stage: each candidate's row in the item tensors
SCORES = "pair_scores"  # its output: [N] probabilities, or with several labels [N, labels] predictions


class Role(Strict):
    side: Side  # whether the tensor has a row per user, per item or per candidate
    type: Literal["float16", "float32", "int32", "int64"]
    shape: tuple[int, ...]  # of one row


class Signature(Strict):
    """A stage's tensors. An input is the encoder's or an earlier stage's.

    The pair stage takes one row of each user tensor, and whole tables of the item tensors together with `ROWS`.
    """

    inputs: dict[str, Role]
    outputs: dict[str, Role]

    @classmethod
    def of(cls, graph: onnx.GraphProto, sides: Mapping[str, str]) -> Self:
        """Raises `KeyError` or `ValueError` for a tensor that has no side, or a type that no engine knows."""

        def roles(values: Iterable[onnx.ValueInfoProto]) -> dict[str, object]:
            return {
                value.name: {
                    "side": sides[value.name],
                    "type": onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
                    "shape": [dim.dim_value for dim in value.type.tensor_type.shape.dim[1:]],
                }
                for value in values
            }

        return cls.model_validate({"inputs": roles(graph.input), "outputs": roles(graph.output)})

    def sides(self) -> dict[str, Side]:
        return {name: role.side for name, role in (self.inputs | self.outputs).items()}

    def item_inputs(self) -> list[str]:
        """Of the pair stage, these are the tensors that the catalog holds."""
        return [name for name, role in self.inputs.items() if role.side == "item"]
