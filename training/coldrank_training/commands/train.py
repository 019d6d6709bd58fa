"""`coldrank train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldrank.engines.base import Device
from coldrank.errors import DataError
from coldrank.spec import Spec
from coldrank_training import stages
from coldrank_training.commands.common import (
    DataFolder,
    DeviceOption,
    Seed,
    SpecFile,
    print_quality,
    print_refit,
    print_written,
    resumable,
    seeded_spec,
)
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.ranking_metrics import against_popularity, described, explained, main_metrics
from coldrank_training.report.rows import about_feedback

if TYPE_CHECKING:
    from coldrank_training.run import Summary


def train(
    spec_file: SpecFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The run folder to write.")],
    model: Annotated[
        str | None, typer.Option(help="cold (the default), two-tower, deepfm, sedeepfm, lr, fm, dnn or din.")
    ] = None,
    start: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Start from this run, and learn the rows that it lacks."),
    ] = None,
    data: DataFolder = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Train once, without the search and the teacher that add accuracy.")
    ] = False,
    device: DeviceOption = "auto",
    seed: Seed = None,
) -> None:
    """Train a model on the log and the features that a spec names.

    If it is interrupted, the same command resumes. For several GPUs or machines, run it under torchrun.
    """
    spec = seeded_spec(spec_file, seed)
    fitting = stages.of_training(spec, quick=quick, is_warm=start is not None)
    with ProgressBar([stages.READING, *fitting, stages.WRITING]) as bar:
        summary = _train(spec, data or spec_file.parent, output, model, start, quick, device, bar)
    if summary:
        print_summary(summary)
        if note := about_feedback(spec):
            typer.echo(note)
        print_written(output)


def _train(
    spec: Spec,
    folder: Path,
    output: Path,
    model: str | None,
    start: Path | None,
    quick: bool,
    device: Device,
    bar: ProgressBar,
) -> "Summary | None":
    """Only the first rank writes the run, and returns its summary."""
    from coldrank.bundle.folder import Folder, check_replaceable
    from coldrank_training.fitting import distributed
    from coldrank_training.fitting.encoded import pick_device
    from coldrank_training.fitting.progress import Progress, fingerprint
    from coldrank_training.fitting.trainer import Trainer
    from coldrank_training.run import RUN, Run
    from coldrank_training.training_run import Training, report_of

    chosen = pick_device(device)
    check_replaceable(output, RUN)
    training = Training.read(spec, folder, model, Run.load(start) if start else None)
    spec, model, dataset = training.spec, training.model, training.dataset
    what = f"{model} on {len(dataset.train):,} rows"
    if start:
        what = f"{model} from run {Folder(start, RUN, verify=False).id} on {len(dataset.every_row):,} new rows"
    with distributed.joining(chosen):
        keys = distributed.from_all(f"{fingerprint(spec, dataset, chosen.type)} {what}")
        if len(set(keys)) > 1:
            raise DataError("the ranks read different rows or settings; give every machine the same files and command")
        progress = distributed.from_first(lambda: Progress(output, keys[0]))
        with resumable(), Trainer(progress, bar) as trainer:
            where = f"{chosen}, {distributed.count()} ranks" if distributed.count() > 1 else chosen
            plan = f"Training {what}, {len(training.features)} features, on {where}"
            trainer.console.print(plan, *dataset.notes, str(progress), sep="\n")
            try:
                measured, run = training.runs(chosen, trainer, quick=quick)
            finally:
                if not distributed.rank():
                    progress.tidy()
        if distributed.rank():
            return None
    bar.begin(stages.WRITING)
    run.save(output, report_of(measured, run))
    progress.remove()
    return run.summary


def print_summary(summary: "Summary") -> None:
    print_quality(
        {
            summary.model: summary.quality,
            "earlier run": summary.earlier,
            f"{summary.model}, best single fit": summary.undistilled,
            f"teacher ({summary.teacher})": summary.teacher_quality,
            "item popularity": summary.popularity,
        }
    )
    typer.echo(f"\n{explained(main_metrics(summary.quality['valid'])[0])}")
    typer.echo(f"Best model: {summary.chosen} (validation {described(summary.quality['valid'])})")
    if verdict := against_popularity(summary.quality, summary.popularity):
        typer.echo(verdict)
    if summary.recall is not None:
        typer.echo(f"Recall of the teacher's top 10 in the top 100 of 1,000: {summary.recall:.1%}")
    print_refit(summary)
