"""One fit: Adam, a running average of the weights, and early stopping on validation rows."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from coldrank.bundle.card import Quality
from coldrank.errors import DataError
from coldrank.features.values import Array, Columns
from coldrank.spec import Strict
from coldrank_export.staged import Batch
from coldrank_training.fitting.blur import Blur
from coldrank_training.fitting.calibrate import calibration
from coldrank_training.fitting.problem import Problem, rows_of
from coldrank_training.models import Network

_PATIENCE = 4  # checks without a gain
_AVERAGE_EVERY = 4  # steps
_LEAST_STEPS = 60  # between checks


class Point(Strict):
    epoch: float
    train_loss: float
    valid: Quality


@dataclass
class Fit:
    model: Network  # calibrated, and in evaluation mode
    valid: Quality
    logits: Array  # of the validation rows, before calibration
    curve: list[Point]
    optimizer: Columns = field(default_factory=dict)  # Adam's state after the last step
    name: str = ""


class Objective(Protocol):
    def __call__(self, model: Network, rows: Tensor, generator: torch.Generator) -> Tensor:
        """The loss of one step, which covers these training rows."""


class Supervised:
    """Logloss on the training rows, against their labels or against other `targets` in [0, 1]."""

    def __init__(self, problem: Problem, targets: Tensor | None = None) -> None:
        self._x, self._blur = problem.train, Blur(problem.encoder, problem.device)
        self._targets = problem.labels if targets is None else targets

    def __call__(self, model: Network, rows: Tensor, generator: torch.Generator) -> Tensor:
        x = rows_of(self._x, rows)
        self._blur(x, generator)
        return functional.binary_cross_entropy_with_logits(model(x).float(), self._targets[rows])


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """Matrix products in bfloat16 on a CPU that has it in hardware. Weights and every reported figure stay fp32."""
    abilities = torch.cpu.get_capabilities()
    native = device.type == "cpu" and bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
    return torch.autocast("cpu", torch.bfloat16, enabled=native)


@torch.no_grad()
def logits_of(model: Callable[[Batch], Tensor], x: Batch) -> Array:
    parts = [model(rows_of(x, slice(start, start + 2048))) for start in range(0, len(x["user_ids"]), 2048)]
    return torch.cat(parts).float().cpu().numpy()


def judged(logits: Array, problem: Problem) -> tuple[Quality, tuple[float, float]]:
    """Validation figures after calibration on those same rows, and that calibration."""
    if not np.isfinite(logits).all():
        raise DataError("training diverged; set a smaller train.learning_rate")
    scale, shift = calibration(logits, problem.judge.labels, problem.judge.negative_rate)
    return problem.judge(expit(logits.astype(np.float64) * scale + shift)), (scale, shift)


def merit(quality: Quality) -> float:
    """What fits are compared by. GAUC is the aim; AUC rests on many more pairs, and steadies it."""
    return (quality.gauc + quality.auc) / 2


def batch_size(problem: Problem) -> int:
    """A power of two that gives about 200 steps an epoch."""
    return problem.spec.train.batch_size or 2 ** min(max(round(math.log2(len(problem.labels) / 200)), 6), 12)


def optimizer_for(model: Network, learning_rate: float, decay: float) -> torch.optim.Adam:
    tables = model.tables()
    rest = [parameter for parameter in model.parameters() if not any(parameter is table for table in tables)]
    groups: list[dict[str, Any]] = [{"params": tables, "weight_decay": decay}, {"params": rest}]
    return torch.optim.Adam(groups, learning_rate, fused=True)


def optimizer_state(model: Network, optimizer: torch.optim.Adam) -> Columns:
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    return {f"{name}:{part}": value.cpu().numpy() for name, state in states.items() for part, value in state.items()}


def _batches(count: int, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(count, generator=generator).tensor_split(math.ceil(count / size))


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """In this thread. Rows that have decayed to almost nothing would otherwise slow every step."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@flushing_denormals()
def fit(
    problem: Problem,
    model: Network,
    l2: float,
    seed: int,
    objective: Objective | None = None,
    *,
    epochs: float | None = None,
    pace: float = 1.0,
    keep_last: bool = False,
    advance: Callable[[float], None] = lambda epochs: None,
) -> Fit:
    """Train `model`, and return the average of its recent weights at the best check, or with `keep_last` at the last.

    `l2` is the precision of a Gaussian prior on the embeddings, so its effect does not depend on the log's length.
    """
    settings, count, size = problem.spec.train, len(problem.labels), batch_size(problem)
    model = model.to(problem.device).train()
    average = copy.deepcopy(model).eval().requires_grad_(False)
    live, averaged = [parameter.detach() for parameter in model.parameters()], list[Tensor](average.parameters())
    optimizer = optimizer_for(model, pace * settings.learning_rate, l2 / count)
    objective, generator = objective or Supervised(problem), torch.Generator().manual_seed(seed)
    per_epoch = math.ceil(count / size)
    steps = math.ceil(per_epoch * (epochs or settings.epochs))
    check_every = max(per_epoch // 2, _LEAST_STEPS)

    best: Fit | None = None
    curve: list[Point] = []
    losses: list[Tensor] = []
    waited = 0
    for step, rows in zip(range(1, steps + 1), _batches(count, size, generator), strict=False):
        with fast_products(problem.device):
            loss = objective(model, rows.to(problem.device), generator)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.detach())
        if step % _AVERAGE_EVERY == 0 or step == steps:
            # The average spans about the last quarter of the steps so far.
            torch._foreach_lerp_(averaged, live, min(1.0, 4 * _AVERAGE_EVERY / step))
            advance(_AVERAGE_EVERY / per_epoch)
        if step % check_every and step < steps:
            continue
        logits = logits_of(average, problem.valid)
        quality, scale_and_shift = judged(logits, problem)
        curve.append(Point(epoch=step / per_epoch, train_loss=float(torch.stack(losses).mean()), valid=quality))
        losses.clear()
        gain = merit(quality) - max((merit(point.valid) for point in curve[:-1]), default=-math.inf)
        if gain > 0 or keep_last:
            best = Fit(copy.deepcopy(average), quality, logits, curve)
            best.model.calibration.copy_(torch.tensor(scale_and_shift))
        waited = 0 if gain > 1e-4 or keep_last else waited + 1
        if waited == _PATIENCE:
            break
    if best is None:
        raise DataError("there are no training rows")
    best.optimizer = optimizer_state(model, optimizer)
    return best
