"""Options and output that several commands share."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coldrank.bundle.card import Quality
from coldrank.engines.base import Device
from coldrank.errors import SpecError
from coldrank.spec import Spec, load_spec
from coldrank_training.ranking_metrics import NAMES, lines_of
from coldrank_training.report.rows import print_table

if TYPE_CHECKING:
    from coldrank_training.run import Summary

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec; `coldrank init` drafts one.")]
DataFolder = Annotated[Path | None, typer.Option(help="Where the spec's files are (default: beside the spec).")]
DeviceOption = Annotated[Device, typer.Option(help="cuda fails unless CUDA is really in use.")]
Seed = Annotated[int | None, typer.Option(help="In place of train.seed.")]


def seeded_spec(path: Path, seed: int | None) -> Spec:
    spec = load_spec(path)
    return spec if seed is None else spec.with_settings("train", seed=seed)


def refuse_ranks(command: str) -> None:
    """Each rank would do all the work, and on the first GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SpecError(f"{command} runs in one process, so run it without torchrun")


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run the same command to resume.", err=True)
        raise


def print_quality(rows: Mapping[str, Mapping[str, Quality]]) -> None:
    """One line per scorer, split and label."""
    print_figures(lines_of(rows))


def print_figures(lines: Sequence[tuple[str, str, Mapping[str, Any]]]) -> None:
    """Each line is a scorer, a split and some fields of `Quality`. A figure that no line has is left out."""
    shown = [key for key in NAMES if any(figures.get(key) is not None for _, _, figures in lines)]
    rows = []
    for name, split, figures in lines:
        cells = ("" if figures.get(key) is None else f"{figures[key]:.4f}" for key in shown)
        rows.append([name, split, f"{figures['rows']:,}", *cells])
    print_table(["", "split", "rows", *(NAMES[key] for key in shown)], rows)


def print_refit(summary: "Summary") -> None:
    if refit := summary.refit:
        typer.echo(refit)
        if refit.quality:
            print_quality({f"{summary.model}, refitted": refit.quality})


def print_written(run: Path) -> None:
    """The next command names the bundle after the run, so that pasting it does not replace another run's bundle."""
    from coldrank_training.report.page import REPORT

    name, renamed = re.subn(r"\brun\b", "bundle", run.resolve().name)
    export = shlex.join(["coldrank", "export", str(run), "-o", name if renamed else f"{name}-bundle"])
    typer.echo(f"Wrote {run}; see {run / REPORT}. Next: {export}")
