"""Options and output that several commands share."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from coldrank.bundle.card import Quality
from coldrank.engines.base import Device
from coldrank.errors import SpecError
from coldrank.spec import Spec, load_spec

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
    """One line per scorer and split."""
    table = Table("", "split", "rows", "GAUC", "AUC", "logloss", "calibration", box=None)
    for split in dict.fromkeys(split for splits in rows.values() for split in splits):
        for name, splits in rows.items():
            if each := splits.get(split):
                figures = (f"{value:.4f}" for value in (each.gauc, each.auc, each.logloss, each.calibration))
                table.add_row(name + ", before the refit" * each.before_refit, split, f"{each.rows:,}", *figures)
    Console(markup=False, highlight=False, width=120).print(table)


def print_refit(summary: "Summary") -> None:
    if refit := summary.refit:
        typer.echo(refit)
        if refit.quality:
            print_quality({f"{summary.model}, refitted": refit.quality})
