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

    loaded = Run.load(run)
    bundle, refit = loaded.export(output, precision), loaded.summary.refit
    print_quality({bundle.card.model: bundle.card.quality})
    if refit:
        earlier = " and ".join(split for split in bundle.card.quality if split not in refit.quality)
        typer.echo(f"The {earlier} figures were measured before the model was refitted on those rows")
    error = max(value for name, value in bundle.card.checks.items() if name.endswith("_error"))
    typer.echo(f"Wrote {output}: version {bundle.version}, {precision}, scores within {error:.1g} of torch's")
