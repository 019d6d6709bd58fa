"""`coldrank models`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from coldrank.bundle.listing import Listing
from coldrank.bundle.registry import KEEP, ModelRegistry, local_bundle
from coldrank.errors import SpecError, StoreError, shown

models = typer.Typer(help="Publish, compare and roll back a server's model versions.", no_args_is_help=True)
Models = Annotated[
    str, typer.Argument(metavar="MODELS", help="The folder that `coldrank serve` follows: a path or an s3:// URL.")
]
Keep = Annotated[int, typer.Option(min=2, help="Versions to keep, besides those that are pinned or being compared.")]
_VERSION = typer.Argument(help="A number or an id from `list`.")


@models.command("list")
def list_versions(folder: Models) -> None:
    """Show each version, oldest first."""
    registry = ModelRegistry(folder)
    listing, summaries, refused = registry.as_opened, {}, {}
    for number in listing.numbers:
        try:
            summaries[number] = registry.summary(number)
        except StoreError as error:
            refused[number] = error
    served = next((number for number in listing.preferred() if number in summaries), None)
    shares = {arm.number: arm.share for arm in listing.split.arms} if listing.split else {}
    for number in listing.numbers:
        if number in refused:
            typer.echo(f"{number:>6}  refused: {refused[number]}")
            continue
        summary, quality = summaries[number], summaries[number].quality
        notes = [
            f"{datetime.fromtimestamp(summary.written_at, UTC):%Y-%m-%d %H:%M:%S}Z",
            summary.model,
            "" if summary.position is None else f"has learned feedback to position {summary.position:,}",
            f"delta of {listing.bases[number]}" if number in listing.bases else "",
            f"logloss {quality.logloss:.4f} on {quality.rows:,} rows" if quality else "",
            "(before the refit)" if quality and quality.before_refit else "",
            "pinned" * (number == listing.pinned),
            "shadow" * (number in listing.shadows),
            f"served to {shares[number]:g}%" if number in shares else "served" * (number == served),
        ]
        typer.echo(f"{number:>6}  {summary.id}  {'  '.join(filter(None, notes))}")


@models.command()
def publish(
    folder: Models,
    bundle: Annotated[str, typer.Argument(help="What `coldrank export` wrote.")],
    keep: Keep = KEEP,
    shadow: Annotated[bool, typer.Option("--shadow", help="As a shadow, so that it answers no request.")] = False,
) -> None:
    """Add a bundle as the newest version. It has to load and score first. The folder is made if need be."""
    from coldrank.ranker import Ranker

    path = local_bundle(bundle)
    with Ranker(path, device="cpu", threads=1) as ranker:
        ranker.warm_up()
    registry = ModelRegistry.create(folder)
    number = registry.publish(path, keep=keep, shadow=shadow)
    typer.echo(f"Published model {ranker.version} as version {number}" + ", a shadow" * shadow)
    if not shadow:
        say_what_stays(registry.listing())


def say_what_stays(listing: Listing) -> None:
    """After a version has been published."""
    if listing.split:
        typer.echo("The split stays as it is until `coldrank models promote`, `rollback` or `unpin`")
    elif listing.pinned:
        typer.echo(f"Version {listing.pinned} stays in service until `coldrank models unpin`")


@models.command()
def pin(folder: Models, version: Annotated[str, _VERSION]) -> None:
    """Serve this version, whatever is published later. This ends a split."""
    typer.echo(f"Pinned version {ModelRegistry(folder).pin(version)}")


@models.command()
def unpin(folder: Models) -> None:
    """Serve the newest version again. This ends a split."""
    ModelRegistry(folder).unpin()
    typer.echo("Following the newest version")


@models.command()
def rollback(folder: Models) -> None:
    """Go back to the version before the served one. That is a split's control, or what was served before `promote`."""
    typer.echo(f"Pinned version {ModelRegistry(folder).roll_back()}; `coldrank models unpin` follows the newest again")


@models.command()
def shadow(
    folder: Models,
    version: Annotated[str | None, _VERSION] = None,
    end: Annotated[bool, typer.Option("--end", help="End this version's shadow or, without one, all.")] = False,
) -> None:
    """Try a version on real requests, without it answering any."""
    registry = ModelRegistry(folder)
    if end:
        listing = registry.end_shadows(version)
    elif version is None:
        raise SpecError("name the version that is to be a shadow, or give --end")
    else:
        listing = registry.shadow(version)
    if not listing.split and (served := listing.preferred()):
        typer.echo(f"Version {served[0]} is served" + ", and pinned" * (served[0] == listing.pinned))
    typer.echo(f"Comparing {listing.compared()}" if listing.compared() else "No versions are being compared")


@models.command()
def split(
    folder: Models,
    shares: Annotated[list[str], typer.Argument(metavar="VERSION=PERCENT...", help="Such as 12=90 14=10.")],
) -> None:
    """Divide the users among versions. Each user keeps their version, on every server."""
    percentages = {}
    for text in shares:
        version, _, share = text.partition("=")
        if version in percentages:
            raise SpecError(f"version {shown(version)} is named twice")
        try:
            percentages[version] = float(share.removesuffix("%"))
        except ValueError as error:
            raise SpecError(f"expected VERSION=PERCENT, such as 14=10, got {shown(text)}") from error
    listing = ModelRegistry(folder).split(percentages)
    typer.echo(f"Comparing {listing.compared()}. Version {listing.chosen[0]} is the control")


@models.command()
def promote(folder: Models, version: Annotated[str, _VERSION]) -> None:
    """Give all users this version, and pin it. This ends a split or a shadow, and `rollback` undoes it."""
    number = ModelRegistry(folder).promote(version)
    typer.echo(f"Pinned version {number} for all users; `coldrank models unpin` follows the newest again")


@models.command()
def report(
    folder: Models,
    state: Annotated[str, typer.Option(envvar="COLDRANK_STATE", help="The servers' --state.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how the versions in a split or a shadow are doing."""
    from coldrank.live.opening import open_store
    from coldrank.traffic.report import report
    from coldrank.traffic.show import show

    found = report(ModelRegistry(folder), open_store(state, create=False))
    typer.echo(found.model_dump_json()) if as_json else show(found)
