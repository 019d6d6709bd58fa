"""`coldrank export`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from coldrank.bundle.card import Precision
from coldrank.bundle.registry import ModelRegistry
from coldrank.commands.models import say_what_stays
from coldrank.s3 import is_s3
from coldrank_training.commands.common import print_quality


def export(
    run: Annotated[Path, typer.Argument(help="What `coldrank train` or `coldrank select` wrote.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="The bundle folder to write, or an s3:// MODELS folder to publish to."),
    ],
    precision: Annotated[Precision, typer.Option(help="int8 is for CPUs only.")] = "fp16",
) -> None:
    """Turn a run into a bundle, which is what a server loads.

    The bundle holds the model as ONNX, and the users and items. Its scores are checked against the run's.
    """
    from coldrank_training.run import Run

    trained, written = Run.load(run), f"Wrote {output}: model"
    if is_s3(output):
        registry = ModelRegistry.create(output)
        with tempfile.TemporaryDirectory() as folder:
            bundle = trained.export(Path(folder, "bundle"), precision)
            written = f"Published version {registry.publish(bundle.folder.path)} in {registry.location}: model"
        say_what_stays(registry.listing())
    else:
        bundle = trained.export(output, precision)
    print_quality({bundle.card.model: bundle.card.quality})
    error = max(value for name, value in bundle.card.checks.items() if name.endswith("_error"))
    typer.echo(f"{written} {bundle.version}, in {precision}. Its scores are within {error:.1g} of the run's.")
    if not is_s3(output):
        path = shlex.quote(str(output))
        typer.echo(f"Next: coldrank serve {path}, or for a running server: coldrank models publish models {path}")
