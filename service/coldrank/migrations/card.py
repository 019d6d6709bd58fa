"""The card of a bundle of format 1, which only named its tensors. A name began with the tensor's side."""

from collections.abc import Callable
from typing import Any

import onnx

from coldrank.tensors import Signature


def with_roles(card: dict[str, Any], read_graph: Callable[[Any], onnx.ModelProto]) -> dict[str, Any]:
    """The card as format 2 has it. Raises `KeyError`, `TypeError` or `ValueError` if it does not fit the graphs."""
    stages = {}
    for stage, names in dict(card["stages"]).items():
        sides = {name: str(name).partition("_")[0] for name in (*names["inputs"], *names["outputs"])}
        stages[stage] = Signature.of(read_graph(stage).graph, sides)
    return card | {"stages": stages}
