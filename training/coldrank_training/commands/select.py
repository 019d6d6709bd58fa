"""`coldrank select`."""

from pathlib import Path
from typing import Annotated

import typer

from coldrank_training import stages
from coldrank_training.commands.common import (
    DataFolder,
    DeviceOption,
    Seed,
    SpecFile,
    print_refit,
    print_written,
    refuse_ranks,
    resumable,
    seeded_spec,
)
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.report.rows import about_feedback, paper_cells, paper_head, print_table, reported_split
from coldrank_training.selection.record import Budget, Selection


def select(
    spec_file: SpecFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The run folder to write.")],
    candidates: Annotated[int, typer.Option(help="Candidates per request.")] = 1000,
    p99_ms: Annotated[float, typer.Option(help="The limit on a whole request's 99th percentile.")] = 10,
    qps: Annotated[float, typer.Option(help="The load at which that limit must hold.")] = 200,
    data: DataFolder = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer shapes, shorter timings and a shorter table.")] = False,
    device: DeviceOption = "auto",
    seed: Seed = None,
) -> None:
    """Train the most accurate model that meets a latency budget.

    It times real servers, so run it on an idle machine like the one that will serve. The same command resumes.
    """
    refuse_ranks("select")
    budget, spec = Budget(candidates=candidates, p99_ms=p99_ms, qps=qps), seeded_spec(spec_file, seed)
    with resumable(), ProgressBar(stages.of_selection(spec)) as bar:
        from coldrank_training.data.dataset import load_dataset
        from coldrank_training.select import select as run_selection
        from coldrank_training.selection.search import QUICK, Effort

        dataset = load_dataset(spec, data or spec_file.parent)
        outcome = run_selection(spec, dataset, budget, output, device, QUICK if quick else Effort(), bar)
    print_selection(outcome.selection)
    print_refit(outcome.run.summary)
    if note := about_feedback(spec):
        typer.echo(note)
    print_written(output)


def print_selection(selection: Selection) -> None:
    split = reported_split(selection.table[0].quality)
    head = [f"{split} rows", *paper_head(selection.table[0])]
    print_table(head, [[row.name, *paper_cells(row)] for row in selection.table])
    typer.echo(f"Selected {selection.shape}: {', '.join(selection.selected)}")
    if dropped := [name for name in selection.gates if name not in selection.selected]:
        typer.echo(f"Dropped: {', '.join(dropped)}")
    typer.echo(selection.reason)
    typer.echo(selection.lead_over_two_tower)
