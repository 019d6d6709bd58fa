"""Embedding tables that grow in place, and know which of their rows have changed."""

import numpy as np
import torch
from torch import Tensor, nn

from coldrank.features.values import Array, Columns
from coldrank_training.fitting.optimizer import SparseTable

_ROOM = 1.25  # times its rows, that a table makes room for when it is full
_ROW_STATE = ("exp_avg_sq", "updated")  # the optimizer's arrays that have a row for each of the table's


class GrowingTable:
    """The model and its running average share it, since averaging would touch every row in every step.

    With `apart`, the average has a table of its own, which gets only the rows that are passed on to it.
    """

    def __init__(self, parameter: nn.Parameter, averaged: nn.Parameter, optimizer: SparseTable, *, apart: bool) -> None:
        self._parameter, self._averaged, self._optimizer, self.is_apart = parameter, averaged, optimizer, apart
        self._memory = {"weights": parameter.data, "changed": torch.zeros(len(parameter), dtype=torch.bool)}
        self._memory |= {part: optimizer.state[part] for part in _ROW_STATE}
        self._memory |= {"average": averaged.data} if apart else {}
        self._resize(len(parameter))

    def _resize(self, rows: int) -> None:
        self._rows = rows
        self._parameter.data = self._memory["weights"][:rows]
        self._averaged.data = self._memory["average" if self.is_apart else "weights"][:rows]
        self._optimizer.state |= {part: self._memory[part][:rows] for part in _ROW_STATE}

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

    def rows_with_a_gradient(self) -> Tensor:
        if self._parameter.grad is None:
            return torch.empty(0, dtype=torch.int64)
        self._parameter.grad = gradient = self._parameter.grad.coalesce()
        return gradient.indices()[0]

    def pass_on(self, rows: Tensor | None = None) -> None:
        """Give the average these rows, or every row in which it differs."""
        if self.is_apart:
            weights = self._parameter.data
            rows = (weights != self._averaged).any(dim=1).nonzero()[:, 0] if rows is None else rows
            self._averaged.data[rows] = weights[rows]
            self.note_changes(rows.numpy())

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
