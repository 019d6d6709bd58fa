"""One progress bar for a whole command, with an estimate of the time left."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Self

from rich import progress as bars
from rich.console import Console

LINE_SECONDS = 30.0  # between two lines, where stderr is no terminal
_LEAST_LEFT = 0.15  # of a stage's expected time, however long the stage has already taken


@dataclass(frozen=True)
class Stage:
    """A part of a command, and how long it usually takes: the time of so many whole fits, plus so many seconds."""

    name: str
    fits: float = 0
    seconds: float = field(default=0, compare=False)  # a plan may give a stage a time of its own
    parallel: bool = False  # whether its fits run two at a time where there are cores for that


class Estimate:
    """The time left in a sequence of stages. It is unknown until the first fit shows how long a fit takes."""

    def __init__(self, stages: Sequence[Stage], clock: Callable[[], float] = time.monotonic) -> None:
        self._stages, self._clock = list(stages), clock  # the current stage and those to come
        self._started = self._stage_started = clock()
        self._finished_fits: list[float] = []
        self._running_fit: float | None = None
        self.at_once = 1  # fits

    @property
    def stage(self) -> str:
        return self._stages[0].name if self._stages else ""

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    def begin(self, stage: Stage) -> None:
        """Those before it are done or not needed. A stage that is not to come counts as part of the current one."""
        if stage in self._stages[1:]:
            self._stages, self._stage_started = self._stages[self._stages.index(stage) :], self._clock()

    def insert(self, stage: Stage) -> None:
        """Begin a stage that was not planned, in place of the current one."""
        self._stages, self._stage_started = [stage, *self._stages[1:]], self._clock()

    def fit_takes(self, seconds: float, *, finished: bool) -> None:
        """The time of a whole fit, or a guess at it, which counts until some fit has finished."""
        if finished:
            self._finished_fits.append(seconds)
        else:
            self._running_fit = seconds

    def left(self) -> float | None:
        fit = mean(self._finished_fits) if self._finished_fits else self._running_fit
        if fit is None or not self._stages:
            return None
        now, *later = (
            each.seconds + each.fits * fit / (min(self.at_once, 2) if each.parallel else 1) for each in self._stages
        )
        return max(now - (self._clock() - self._stage_started), _LEAST_LEFT * now) + sum(later)


def spoken(seconds: float) -> str:
    """Rounded up, and no more exactly than an estimate deserves."""
    if seconds <= 90:
        return f"{5 * max(math.ceil(seconds / 5), 1)} seconds"
    return f"{math.ceil(seconds / 60)} minutes" if seconds <= 7200 else f"{seconds / 3600:.1f} hours"


class ProgressBar:
    """A bar on a terminal, and elsewhere a plain line now and then. Under torchrun, only the first rank shows it."""

    def __init__(self, stages: Sequence[Stage] = (), *, quiet: bool = False) -> None:
        quiet = quiet or int(os.environ.get("RANK", 0)) > 0
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self.estimate = Estimate(stages)
        self.running: dict[str, float] = {}  # the epoch of each fit that is under way, by name
        columns = bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False)
        self._bar = bars.Progress(*columns, console=self.console, transient=True, auto_refresh=False)
        self._task = self._bar.add_task("", total=None)
        self._closed, self._thread = threading.Event(), threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self._bar.start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        if self.console.is_terminal:
            self._bar.stop()

    def begin(self, stage: Stage) -> None:
        self.estimate.begin(stage)

    def _show(self) -> None:
        while not self._closed.wait(1 if self.console.is_terminal else LINE_SECONDS):
            fits = [f"{name} at epoch {epoch:.1f}" for name, epoch in self.running.copy().items()]
            text = ": ".join(filter(None, [self.estimate.stage, "; ".join(fits)]))
            if (left := self.estimate.left()) is not None:
                share = self.estimate.elapsed / (self.estimate.elapsed + left)
                self._bar.update(self._task, total=1, completed=share)
                text = f"{math.floor(100 * share)}%, about {spoken(left)} left. {text}"
            if self.console.is_terminal:
                self._bar.update(self._task, description=text, refresh=True)
            elif text:
                self.console.print(text)
