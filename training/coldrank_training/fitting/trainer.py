"""Running several fits at once, with progress bars."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from rich import progress as bars
from rich.console import Console

from coldrank.engines.base import usable_cores
from coldrank_training.fitting import distributed
from coldrank_training.fitting.fit import Fit, Fitting, Job
from coldrank_training.fitting.progress import Progress

_AT_ONCE = 4


class Trainer:
    """Batches this small keep one core busy but not two, so the cores go to separate fits first.

    With a `progress` folder it does no step twice. A recipe is a repeatable sequence of jobs, so it is then resumable.
    """

    def __init__(self, progress: Progress | None = None, *, quiet: bool = False) -> None:
        self._progress = progress
        self.console = Console(
            stderr=True, quiet=quiet or distributed.rank() > 0, markup=False, highlight=False, soft_wrap=True
        )
        name, epoch = bars.TextColumn("{task.description}", markup=False), bars.TextColumn("epoch {task.completed:.1f}")
        columns = name, bars.BarColumn(), epoch, bars.TimeElapsedColumn()
        self._bars = bars.Progress(*columns, console=self.console, transient=True)
        self._stopping, self._building = threading.Event(), threading.Lock()
        self._threads_before = torch.get_num_threads()
        self._cores = min(usable_cores(), self._threads_before)
        self._at_once = min(self._cores, _AT_ONCE) if distributed.count() == 1 else 1  # ranks must keep in step

    def __enter__(self) -> Self:
        torch.set_num_threads(max(self._cores // self._at_once, 1))
        if self.console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self._bars.stop()
        torch.set_num_threads(self._threads_before)

    def run(self, jobs: Sequence[Job]) -> list[Fit]:
        if self._at_once == 1:
            return [self._fit(job) for job in jobs]  # in this thread, whose GPU is the rank's own
        with ThreadPoolExecutor(self._at_once) as pool:
            try:
                return list(pool.map(self._fit, jobs))
            except BaseException:
                self._stopping.set()
                raise

    def _fit(self, job: Job) -> Fit:
        spec, checkpoint = job.data.spec, None
        if self._progress and job.resumable:
            key = job.name, job.l2, job.seed, job.epochs, spec.model_dump_json(), list(job.data.encoder.features)
            checkpoint = self._progress.step("fits", *key)
        with self._building:
            fitting = Fitting(job, checkpoint)
        if fitting.finished:
            return fitting.run()
        if fitting.epoch:
            self.console.print(f"{job.name}: resuming at epoch {fitting.epoch:.2f}")
        task = self._bars.add_task(job.name, total=job.epochs or spec.train.epochs)

        def report(epoch: float) -> None:
            if self._stopping.is_set():
                raise KeyboardInterrupt
            self._bars.update(task, completed=epoch)

        result = fitting.run(report)
        self._bars.remove_task(task)
        if job.validated:
            figures = f"validation GAUC {result.valid.gauc:.4f}, AUC {result.valid.auc:.4f}"
            self.console.print(f"{job.name}: {figures} ({result.curve[-1].epoch:.1f} epochs)")
        return result
