"""Embedding tables that grow in place, and know which of their rows have changed."""

import numpy as np
import torch
from torch import Tensor, nn

from coldrank.features.values import Array, Columns
from coldrank_training.fitting.optimizer import SparseTable

_ROOM = 1.25  # times its rows, that a table makes room for when it is full
ROW_STATE = ("exp_avg_sq", "updated")  # the optimizer's arrays that have a row for each of the table's


class GrowingTable:
    """The model and its running average share it, since averaging would touch every row in every step."""

    def __init__(self, parameter: nn.Parameter, averaged: nn.Parameter, optimizer: SparseTable) -> None:
        self._parameters, self._optimizer = (parameter, averaged), optimizer
        self._memory: dict[str, Tensor] = {
            "weights": parameter.data,
            "changed": torch.zeros(len(parameter), dtype=torch.bool),
        }
        self._memory |= {part: optimizer.state[part] for part in ROW_STATE}
        self._resize(len(parameter))

    def _resize(self, rows: int) -> None:
        self._rows = rows
        for parameter in self._parameters:
            parameter.data = self._memory["weights"][:rows]
        self._optimizer.state |= {part: self._memory[part][:rows] for part in ROW_STATE}

    def append(self, sources: Array) -> None:
        """New rows, each a copy of one that it has."""
        start, end = self._rows, self._rows + len(sources)
        for part, memory in self._memory.items():
            if end > len(memory):
                self._memory[part] = memory.new_empty((int(_ROOM * end), *memory.shape[1:]))
                self._memory[part][:start] = memory[:start]
            self._memory[part][start:end] = memory[torch.from_numpy(sources)]
        self._resize(end)
        self.note_changes(np.arange(start, end))

    def before_step(self, only: Tensor | None = None) -> None:
        """Note the rows that have a gradient, after dropping that of any row that is not among `only`."""
        parameter = self._parameters[0]
        if parameter.grad is None:
            return
        gradient = parameter.grad.coalesce()
        if only is not None:
            kept = torch.isin(gradient.indices()[0], only)
            rows, values = gradient.indices()[:, kept], gradient.values()[kept]
            gradient = torch.sparse_coo_tensor(rows, values, gradient.shape, check_invariants=False, is_coalesced=True)
        parameter.grad = gradient
        self.note_changes(gradient.indices()[0].numpy())

    def note_changes(self, rows: Array) -> None:
        self._memory["changed"].numpy()[rows] = True

    def forget_changes(self) -> None:
        self._memory["changed"].zero_()

    def changed_rows(self) -> Array:
        """Ascending."""
        return np.flatnonzero(self._memory["changed"].numpy()[: self._rows])


def table_of(key: str) -> str | None:
    """The parameter whose rows an array of the weights or of the optimizer's state follows, if it is a table."""
    name, _, part = key.partition(":")
    return None if part == "step" else name


def at_rows(arrays: Columns, rows: Columns) -> Columns:
    """Weights, or an optimizer's state, with only these rows of each table. `rows` is by the table's name."""
    return {key: array[rows[name]] if (name := table_of(key)) in rows else array for key, array in arrays.items()}
