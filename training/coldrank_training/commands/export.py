"""`coldrank export`."""

from pathlib import Path
from typing import Annotated

import typer

from coldrank.bundle.card import Precision
from coldrank_training.commands.common import print_quality


def export(
    run: Annotated[Path, typer.Argument(help="What `coldrank train` or `coldrank select` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle folder to write.")],
    precision: Annotated[Precision, typer.Option(help="int8 is for CPUs only.")] = "fp16",
) -> None:
    """Export a run as an ONNX bundle, checked against torch."""
    from coldrank_training.run import Run

    bundle = Run.load(run).export(output, precision)
    print_quality({bundle.card.model: bundle.card.quality})
    error = max(value for name, value in bundle.card.checks.items() if name.endswith("_error"))
    typer.echo(f"Wrote {output}: version {bundle.version}, {precision}, scores within {error:.1g} of torch's")
