"""The training loop that `train` and `learn` share."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from coldrank.features.values import Columns
from coldrank_training.checkpoint import Parts
from coldrank_training.fitting.optimizer import Optimizer, TableSettings
from coldrank_training.models import Network


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """In this thread. Rows that have decayed to almost nothing would otherwise slow every step."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class TrainingLoop:
    """A model, its optimizer, and the running average of its weights, which is what gets measured and served.

    `tables` gives the settings of each embedding table, by the parameter's name.
    """

    def __init__(self, model: Network, learning_rate: float, tables: Callable[[str], TableSettings]) -> None:
        self.model = model.train()
        self.average = copy.deepcopy(model).eval().requires_grad_(False)
        self.optimizer = Optimizer(model, learning_rate, tables)

    def step(self, loss: Tensor) -> None:
        """One update of `model`, which the loss was computed with."""
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()

    def update_average(self, share: float) -> None:
        """Move the average this share of the way to the current weights."""
        self.optimizer.sweep()
        weights = [parameter.detach() for parameter in self.model.parameters()]
        torch._foreach_lerp_(list[Tensor](self.average.parameters()), weights, min(1.0, share))

    def state(self) -> dict[str, Columns]:
        return {"weights": self.model.arrays(), "average": self.average.arrays(), "optimizer": self.optimizer.state()}

    def restore(self, state: Parts) -> None:
        self.model.restored(state["weights"])
        self.average.restored(state["average"])
        self.optimizer.restore(state["optimizer"])
