"""`coldrank models`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import KEEP, ModelRegistry
from coldrank.errors import StoreError

models = typer.Typer(help="List, publish, pin and roll back the versions in a MODELS folder.", no_args_is_help=True)
Models = Annotated[Path, typer.Argument(metavar="MODELS", help="The folder that `coldrank serve` follows.")]
Keep = Annotated[int, typer.Option(min=2, help="Versions to keep, besides a pinned one.")]


@models.command("list")
def list_versions(folder: Models) -> None:
    """Show each version, oldest first."""
    registry = ModelRegistry(folder)
    served, _ = registry.current() or (0, None)
    for number in registry.numbers():
        try:
            bundle = Bundle(registry.folder(number))
        except StoreError as error:
            typer.echo(f"{number:>6}  refused: {error}")
            continue
        origin, quality = bundle.snapshot.origin, bundle.card.quality.get("valid")
        notes = [
            f"{datetime.fromtimestamp(bundle.folder.written_at, UTC):%Y-%m-%d %H:%M:%S}Z",
            bundle.card.model,
            f"online to position {origin.position}" if origin.store else "batch",
            f"logloss {quality.logloss:.4f} on {quality.rows:,} rows" if quality else "",
            "(before the refit)" if quality and quality.before_refit else "",
            "pinned" * (number == registry.pinned()),
            "served" * (number == served),
        ]
        typer.echo(f"{number:>6}  {bundle.version}  {'  '.join(filter(None, notes))}")


@models.command()
def publish(
    folder: Models, bundle: Annotated[Path, typer.Argument(help="What `coldrank export` wrote.")], keep: Keep = KEEP
) -> None:
    """Add a bundle as the newest version, once it has loaded and scored. The folder is made if need be."""
    from coldrank.ranker import Ranker

    with Ranker(bundle, device="cpu", threads=1) as ranker:
        ranker.warm_up()
    registry = ModelRegistry.create(folder)
    typer.echo(f"Published {ranker.version} as version {registry.publish(bundle, keep=keep)}")
    if pinned := registry.pinned():
        typer.echo(f"Version {pinned} stays in service until `coldrank models unpin`")


@models.command()
def pin(folder: Models, version: Annotated[str, typer.Argument(help="A number or an id from `list`.")]) -> None:
    """Serve this version, whatever is published later."""
    typer.echo(f"Pinned version {ModelRegistry(folder).pin(version)}")


@models.command()
def unpin(folder: Models) -> None:
    """Serve the newest version again."""
    ModelRegistry(folder).unpin()
    typer.echo("Following the newest version")


@models.command()
def rollback(folder: Models) -> None:
    """Pin the version before the one being served."""
    typer.echo(f"Pinned version {ModelRegistry(folder).roll_back()}; `coldrank models unpin` follows the newest again")
