"""Running several fits at once."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch

from coldrank.engines.base import usable_cores
from coldrank_training.fitting import distributed
from coldrank_training.fitting.fit import Fit, Fitting, Job
from coldrank_training.fitting.progress import Progress
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.ranking_metrics import described

_AT_ONCE = 4
_USUAL_EPOCHS = 6  # of a fit, for the first estimate of the time left


class Trainer:
    """Batches this small keep one core busy but not two, so the cores go to separate fits first.

    With a `progress` folder it does no step twice. A recipe is a repeatable sequence of jobs, so it is then resumable.
    """

    def __init__(
        self, progress: Progress | None = None, bar: ProgressBar | None = None, *, quiet: bool = False
    ) -> None:
        self._progress, self.bar = progress, bar or ProgressBar(quiet=quiet)
        self.console = self.bar.console
        self._stopping, self._building = threading.Event(), threading.Lock()
        self._threads_before = torch.get_num_threads()
        self._cores = min(usable_cores(), self._threads_before)
        self._at_once = min(self._cores, _AT_ONCE) if distributed.count() == 1 else 1  # ranks must keep in step
        self.bar.estimate.at_once = self._at_once

    def __enter__(self) -> Self:
        torch.set_num_threads(max(self._cores // self._at_once, 1))
        return self

    def __exit__(self, *_: object) -> None:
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
        started, first = time.monotonic(), fitting.epoch

        def seconds_for(epochs: float) -> float:
            return (time.monotonic() - started) / (fitting.epoch - first) * epochs

        def report(epoch: float) -> None:
            if self._stopping.is_set():
                raise KeyboardInterrupt
            self.bar.running[job.name] = epoch
            expected = min(max(_USUAL_EPOCHS, 1.5 * epoch), job.epochs or spec.train.epochs)
            self.bar.estimate.fit_takes(seconds_for(expected), finished=False)

        result = fitting.run(report)
        self.bar.running.pop(job.name, None)
        if job.epochs is None and not fitting.is_hopeless:
            self.bar.estimate.fit_takes(seconds_for(fitting.epoch), finished=True)
        if job.validated:
            length = f"{fitting.epoch:.1f} epochs{', too far behind to go on' if fitting.is_hopeless else ''}"
            self.console.print(f"{job.name}: validation {described(result.valid)} ({length})")
        return result
