"""Running several fits at once, with progress bars."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from coldrank.engines.base import usable_cores
from coldrank_training.fitting.fit import Fit, Objective, fit
from coldrank_training.fitting.problem import Problem
from coldrank_training.models import Network

_AT_ONCE = 4


@dataclass(frozen=True)
class Job:
    name: str
    problem: Problem
    build: Callable[[], Network]
    l2: float
    seed: int
    objective: Objective | None = None
    epochs: float | None = None
    pace: float = 1.0  # a factor on the learning rate
    keep_last: bool = False


class Workshop:
    """Batches this small keep one core busy but not two, so the cores go to separate fits first."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("epoch {task.completed:.1f}")
        self._bars = Progress(*columns, TimeElapsedColumn(), console=self.console, transient=True)
        self._stopping = threading.Event()
        self._threads_before = torch.get_num_threads()
        self._cores = min(usable_cores(), self._threads_before)

    def __enter__(self) -> Self:
        torch.set_num_threads(max(self._cores // _AT_ONCE, 1))
        if self.console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self._bars.stop()
        torch.set_num_threads(self._threads_before)

    def run(self, jobs: Sequence[Job]) -> list[Fit]:
        models = []
        for job in jobs:  # here and in order, because initial weights come from torch's one global generator
            torch.manual_seed(job.seed)
            models.append(job.build())
        with ThreadPoolExecutor(min(self._cores, _AT_ONCE)) as pool:
            try:
                return list(pool.map(self._fit, jobs, models))
            except BaseException:
                self._stopping.set()
                raise

    def _fit(self, job: Job, model: Network) -> Fit:
        task = self._bars.add_task(job.name, total=job.epochs or job.problem.spec.train.epochs)

        def advance(epochs: float) -> None:
            if self._stopping.is_set():
                raise KeyboardInterrupt
            self._bars.advance(task, epochs)

        result = fit(
            job.problem,
            model,
            job.l2,
            job.seed,
            job.objective,
            epochs=job.epochs,
            pace=job.pace,
            keep_last=job.keep_last,
            advance=advance,
        )
        self._bars.remove_task(task)
        valid, epochs = result.valid, result.curve[-1].epoch
        self.console.print(f"{job.name}: validation GAUC {valid.gauc:.4f}, AUC {valid.auc:.4f} ({epochs:.1f} epochs)")
        return result
