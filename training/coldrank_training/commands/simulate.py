"""`coldrank simulate`."""

import os
from pathlib import Path
from typing import Annotated

import typer

simulate = typer.Typer(help="Make up a shop's logs or visitors, to try coldrank on.", no_args_is_help=True)
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write to. No file is replaced.")]
_CONTENTS = ("two weeks", "the two days after them", "the users", "the items")


@simulate.command()
def clicks(output: Output = Path()) -> None:
    """Write a log of the items that were shown, and whether each was clicked."""
    _write(output, "clicks")


@simulate.command()
def purchases(output: Output = Path()) -> None:
    """Write a log of the items that were bought, which has no label."""
    _write(output, "purchases")


@simulate.command()
def feed(output: Output = Path()) -> None:
    """Write a log with three outcomes, slots, retrieval scores and titles."""
    _write(output, "feed")


def _write(folder: Path, kind: str) -> None:
    import pyarrow.parquet as pq

    from coldrank_training.shop.logs import Shop, write_logs

    for path, contents in zip(write_logs(folder, getattr(Shop, kind)), _CONTENTS, strict=True):
        file = pq.ParquetFile(path)
        typer.echo(f"Wrote {path}, {contents}: {file.metadata.num_rows:,} rows of {', '.join(file.schema_arrow.names)}")


@simulate.command()
def visitors(
    pages: Annotated[int, typer.Option(min=1, max=100_000, help="How many pages they look at.")] = 1000,
    port: Annotated[int, typer.Option(min=1, max=65535, envvar="COLDRANK_PORT", help="The server's port.")] = 8000,
) -> None:
    """Have a server on this machine rank pages, and send it the clicks as feedback.

    It must serve a model of the log of `coldrank simulate clicks`. This command needs its COLDRANK_TOKEN.
    """
    from coldrank_training.shop.visitors import visit

    tokens = {name: os.environ.get(f"COLDRANK_{name.upper()}", "") for name in ("token", "score_token")}
    for model, labels in visit(port, pages, **tokens).items():
        rate = sum(labels) / len(labels)
        typer.echo(f"Model {model} chose {len(labels):,} items, and the simulated visitors clicked {rate:.1%} of them")
