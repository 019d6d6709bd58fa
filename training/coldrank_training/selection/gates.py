"""The SE block, and the ranking of features by their gates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldrank.features.encoder import Encoder
from coldrank_export.staged import Batch
from coldrank_training.fitting.encoded import EncodedDataset
from coldrank_training.fitting.fit import Fit, Job, logits_of
from coldrank_training.fitting.objectives import Loss
from coldrank_training.fitting.stream import Step, Window
from coldrank_training.models.cold import Cold

_FITS = 2
_STEPS = 500  # at least
_EPOCHS = 2  # at least
_WARM_UP = 0.25  # of the steps: an embedding has to learn something before its gate can measure it
_FOLDS = 5  # a fit holds one of them back
_GATE_PENALTY = 3.0  # a gate stays open only if it lowers the summed logloss of the held rows by this much
_LEARNING_RATE = 0.03
_FIRST_GATE = 0.75


class SeBlock(nn.Module):
    """s = sigmoid(W [e_1..e_F] / (F D) + b), one gate per field, after the feature selection of Wang et al. 2020.

    Unlike in the paper, the gates read each field at unit RMS, so they are blind to an embedding's scale.
    """

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, count * size))
        self.bias = nn.Parameter(torch.full((count,), _FIRST_GATE).logit())

    def forward(self, fields: Tensor) -> Tensor:
        """[B, F, D] -> gates [B, F]."""
        inputs = functional.rms_norm(fields.float(), fields.shape[2:], eps=1e-8).flatten(1)
        return torch.sigmoid(functional.linear(inputs, self.weight) / inputs.shape[1] + self.bias)


def gated(fields: Tensor, gates: Tensor, *, noisy: bool) -> Tensor:
    """s e + (1 - s) r, where r is the same field of another row if `noisy`, and else its mean over the rows.

    The paper has s e alone, which the network undoes by growing e or the next layer. Here r grows with them.
    The other row is far away in the batch, since the next one may belong to the same request.
    """
    rest = fields.roll(len(fields) // 2, dims=0) if noisy else fields.mean(dim=0)
    return torch.lerp(rest.detach(), fields, gates[:, :, None])


class GatedCold(Cold):
    """COLD behind an SE block. A gate reads every field, so this model has no separate stages and is never served."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.block = SeBlock(len(self.fields.names), self.size)

    def head(self, fields: Tensor) -> Tensor:
        user, item, cross = torch.split(fields, self.fields.counts, dim=1)
        return self.logits(self.user_terms(user) | self.item_terms(item), cross if cross.shape[1] else None)

    def forward(self, x: Batch) -> Tensor:
        fields = self.fields.flat(x).float()
        with torch.no_grad():
            gates = self.block(fields)
        return self.head(gated(fields, gates, noisy=self.training))


class _BilevelLoss:
    """The network learns from most training rows and the gates from the rest, where memorising earns nothing."""

    def __init__(self, data: EncodedDataset, model: GatedCold, fold: int, warm_up: int) -> None:
        self._model, self._fold, self._warm_up = model, fold, warm_up
        self._penalty = _GATE_PENALTY * _FOLDS / data.train.total
        self._optimizer = torch.optim.Adam(model.block.parameters(), _LEARNING_RATE)
        self._window: Window | None = None
        self._held: Iterator[Batch] = iter(())
        self._of_logits = Loss.from_scratch(data)

    def _is_held(self, uniform: Tensor) -> Tensor:
        return (uniform[:, 0] * _FOLDS).long() == self._fold

    def __call__(self, model: nn.Module, step: Step) -> Tensor:
        if step.window is not self._window:
            self._window, self._held = step.window, self._held_batches(step)
        if step.number > self._warm_up and (held := next(self._held, None)):
            self._step_gates(held)
        free = ~self._is_held(step.window.column("uniform")[step.rows]).cpu()
        x = step.window.take(step.rows[free] if free.any() else step.rows)
        return self._loss(model(x), x)

    def _held_batches(self, step: Step) -> Iterator[Batch]:
        """Without end, unless the window holds no row back. A request is held back whole."""
        held = replace(step.window, matrix=step.window.matrix[self._is_held(step.window.column("uniform"))])
        random = np.random.default_rng([self._fold, step.number])
        while len(held.matrix):
            for rows in held.batches(max(len(held.matrix) // len(step.rows), 1), random):
                yield held.take(torch.from_numpy(rows))

    def _loss(self, logits: Tensor, x: Batch) -> Tensor:
        return self._of_logits(self._model, logits, x)

    def _step_gates(self, x: Batch) -> None:
        with torch.no_grad():
            fields = self._model.fields.flat(x).float()
        gates = self._model.block(fields)
        loss = self._loss(self._model.head(gated(fields, gates, noisy=False)), x)
        loss = loss + self._penalty * gates.sum(dim=1).mean()
        torch.autograd.backward(loss, inputs=list(self._model.block.parameters()))
        self._optimizer.step()
        self._optimizer.zero_grad()


def mean_gates(data: EncodedDataset, l2: float, run: Callable[[Sequence[Job]], list[Fit]]) -> dict[str, float]:
    """Each feature's mean gate on the validation rows, over fits that hold different rows back. Highest first."""
    per_epoch = data.steps_per_epoch
    epochs = max(_EPOCHS, _STEPS / per_epoch)
    models, jobs = [], []
    for at in range(_FITS):
        seed = data.spec.train.seed * 1000 + 500 + at
        torch.manual_seed(seed)
        model = GatedCold(data.encoder).to(data.device)
        objective = _BilevelLoss(data, model, seed % _FOLDS, int(_WARM_UP * epochs * per_epoch))
        models.append(model)
        name = f"cold with the SE block, fit {at + 1}"
        jobs.append(
            Job(name, data, _just(model), l2, seed, objective, epochs, keep_last=True, resumable=False, validated=False)
        )
    run(jobs)

    def gates(x: Batch) -> Tensor:
        return torch.stack([model.block(model.fields.flat(x)) for model in models]).mean(dim=0)

    means = dict(zip(models[0].fields.names, logits_of(gates, data.valid).mean(axis=0).tolist(), strict=True))
    return {name: means[name] for name in sorted(data.encoder.features, key=lambda name: -means[name])}


def _just(model: GatedCold) -> Callable[[], GatedCold]:
    return lambda: model
