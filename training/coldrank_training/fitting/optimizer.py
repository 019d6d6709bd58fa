"""Adam, with sparse updates for large embedding tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from coldrank.features.values import Columns
from coldrank_training.fitting import distributed
from coldrank_training.models import Network

SPARSE_FROM = 100_000  # rows. In a smaller table, updating them all is quicker than finding those that a batch read.
_BETA = 0.999  # Adam's second
_SWEEP_ROWS = 8192
_ROW_PARTS = ("exp_avg", "exp_avg_sq", "updated")  # of a parameter's state, those with a row for each of its rows


@dataclass(frozen=True)
class TableSettings:
    """How Adam treats an embedding table."""

    lr_factor: float = 1.0
    weight_decay: float = 0.0
    epsilon: float = 1e-8
    sparse: bool = False  # whether a large table updates only the rows that a batch read
    always_sparse: bool = False  # and whether one of any size does


class SparseTable:
    """Updates only the rows that have a gradient, by what dense Adam would have done to them since their last update.

    Over those steps the squared gradient's average fades, and the penalty shrinks the row. Momentum would spread a
    gradient over the next steps; here it acts at once, which also saves a copy of the table.
    """

    def __init__(self, table: nn.Parameter, learning_rate: float, settings: TableSettings) -> None:
        self._table, self._rate = table, learning_rate
        self._decay, self._epsilon = settings.weight_decay, settings.epsilon
        self.state = {
            "step": torch.zeros(()),
            "exp_avg_sq": torch.zeros_like(table),
            "updated": torch.zeros(len(table), dtype=torch.int32, device=table.device),
        }

    def step(self) -> None:
        self.state["step"] += 1
        if self._table.grad is None:
            return
        gradient, self._table.grad = self._table.grad.coalesce(), None
        if distributed.count() > 1:  # NCCL reduces no sparse tensors
            rows, values = distributed.stacked(gradient.indices()[0], gradient.values() / distributed.count())
            gradient = torch.sparse_coo_tensor(rows[None], values, gradient.shape, check_invariants=False).coalesce()
        rows = gradient.indices()[0]
        whole = self._table.detach(), self.state["exp_avg_sq"], self.state["updated"]
        weights, squares, updated = parts = [each.index_select(0, rows) for each in whole]
        self._update(weights, squares, updated, gradient.values())
        for each, part in zip(whole, parts, strict=True):
            each.index_copy_(0, rows, part)

    def sweep(self) -> None:
        """Bring every row up to date."""
        whole = self._table.detach(), self.state["exp_avg_sq"], self.state["updated"]
        for weights, squares, updated in zip(
            *(each.tensor_split(len(each) // _SWEEP_ROWS + 1) for each in whole), strict=True
        ):
            self._update(weights, squares, updated, None)

    def _update(self, weights: Tensor, squares: Tensor, updated: Tensor, gradient: Tensor | None) -> None:
        now = int(self.state["step"])
        idle = (now - updated).float()[:, None]
        squares *= torch.exp(idle * math.log(_BETA))
        if gradient is not None:
            squares.addcmul_(gradient, gradient, value=1 - _BETA)
        scale = (squares / (1 - _BETA**now)).addcmul_(weights, weights, value=self._decay**2)
        scale = scale.add_(self._epsilon**2).rsqrt_()
        weights *= (scale * (idle * (-self._rate * self._decay))).exp_()
        if gradient is not None:
            weights.addcmul_(gradient, scale, value=-self._rate)
        updated.fill_(now)


class Optimizer:
    """`tables` gives the settings of each embedding table, by the parameter's name."""

    def __init__(self, model: Network, learning_rate: float, tables: Callable[[str], TableSettings]) -> None:
        self._parameters, self.sparse = dict(model.named_parameters()), dict[Tensor, SparseTable]()
        owners = {pooled.table: pooled for pooled in model.pooled()}
        groups: list[dict[str, Any]] = [{"params": [each for each in model.parameters() if each not in owners]}]
        for name, table in self._parameters.items():
            if table in owners:
                settings = tables(name)
                owners[table].sparse = settings.always_sparse or (settings.sparse and len(table) >= SPARSE_FROM)
                rate = settings.lr_factor * learning_rate
                if owners[table].sparse:
                    self.sparse[table] = SparseTable(table, rate, settings)
                else:
                    options = {"lr": rate, "eps": settings.epsilon, "weight_decay": settings.weight_decay}
                    groups.append({"params": table, **options})
        self.dense = [each for each in model.parameters() if each not in self.sparse]
        self._adam = torch.optim.Adam(groups, learning_rate, fused=True)

    def step(self) -> None:
        """Apply the gradients, and clear them."""
        self._adam.step()
        self._adam.zero_grad()
        for table in self.sparse.values():
            table.step()

    def sweep(self) -> None:
        """Call it before reading a table's rows other than through the model."""
        for table in self.sparse.values():
            table.sweep()

    def state(self) -> Columns:
        """Arrays named `parameter:part`."""
        states = {**self._adam.state, **{table: each.state for table, each in self.sparse.items()}}
        named = {name: states.get(parameter, {}) for name, parameter in self._parameters.items()}
        return {f"{name}:{part}": each.cpu().numpy() for name, state in named.items() for part, each in state.items()}

    def restore(self, state: Columns) -> None:
        """Where `state` has no momentum, that starts at zero."""
        for name, parameter in self._parameters.items():
            if f"{name}:step" not in state:
                continue
            step = torch.tensor(state[f"{name}:step"]).reshape(())
            parts = {part: torch.tensor(state[key]) for part in _ROW_PARTS if (key := f"{name}:{part}") in state}
            if parameter in self.sparse:
                for part, tensor in self.sparse[parameter].state.items():
                    tensor.copy_(parts.get(part, step))  # a row with no time of its last update is up to date
            else:
                parts = {"step": step, "exp_avg": torch.zeros_like(parameter)} | parts
                self._adam.state[parameter] = {part: each.to(parameter.device) for part, each in parts.items()}


def without_momentum(state: Columns) -> Columns:
    """What a run's optimizer hands on to further training: Adam's estimate of each gradient's size.

    Momentum points somewhere only for the last step's weights, and a run's weights are averaged or distilled.
    """
    return {key: array for key, array in state.items() if key.rpartition(":")[2] in ("step", "exp_avg_sq")}
