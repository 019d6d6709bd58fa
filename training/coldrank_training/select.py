"""A whole selection: the search, its progress on disk, and the run with its report."""

from pathlib import Path

from coldrank.bundle.folder import check_replaceable
from coldrank.engines.base import Device
from coldrank.spec import Spec
from coldrank_training import stages
from coldrank_training.data.log import Dataset
from coldrank_training.fitting.encoded import pick_device
from coldrank_training.fitting.progress import Progress, fingerprint
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.report.page import REPORT, render
from coldrank_training.run import RUN
from coldrank_training.selection.record import Budget
from coldrank_training.selection.search import Effort
from coldrank_training.selection.selector import BudgetError, Outcome, Selector
from coldrank_training.selection.timing import ModelTimer

SELECTION = "selection.json"


def select(
    spec: Spec, dataset: Dataset, budget: Budget, output: Path, device: Device, effort: Effort, bar: ProgressBar
) -> Outcome:
    """Write the selected run to `output`. Until then, progress is kept beside it."""
    check_replaceable(output, RUN)
    trains_on = pick_device(device)
    progress = Progress(output, fingerprint(spec, dataset, trains_on.type))
    timer = ModelTimer(budget, device, dataset.sample, progress, effort.seconds)
    try:
        with Trainer(progress, bar) as trainer:
            trainer.console.print(*dataset.notes, str(progress), sep="\n")
            outcome = Selector(Recipe(spec, dataset, trains_on, trainer), timer, effort).select()
    except BudgetError:
        progress.forget("timings")  # the machine may have been busy; the fits serve any budget
        raise
    finally:
        progress.tidy()
    bar.begin(stages.WRITING)
    report = render(outcome.measured, outcome.selection, outcome.run.summary.refit)
    outcome.run.save(output, {SELECTION: outcome.selection.model_dump_json(indent=1), REPORT: report})
    progress.remove()
    return outcome
