"""`coldrank evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer

from coldrank.errors import SpecError
from coldrank.spec.durations import seconds_of
from coldrank_training.commands.common import print_figures, print_quality

if TYPE_CHECKING:
    from coldrank.bundle.bundle import Bundle

_DELAY = "5m"


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="What `coldrank export` wrote.")],
    log: Annotated[str | None, typer.Option(metavar="FILE", help="A log to score.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    replay: Annotated[bool, typer.Option("--replay", help="Feed the log's events back, as to a live server.")] = False,
    delay: Annotated[
        str | None, typer.Option(help=f"How late --replay feeds them back, such as 0s or 2h (default: {_DELAY}).")
    ] = None,
) -> None:
    """Measure a bundle on a log. Without one, print what export measured with it on the run's held-out rows."""
    from coldrank.bundle.bundle import Bundle

    if delay is not None and not replay:
        raise SpecError("--delay needs --replay")
    if replay and log is None:
        raise SpecError("--replay needs a --log to replay")
    delay_seconds = _seconds(_DELAY if delay is None else delay) if replay else None
    opened = Bundle(bundle)
    if log is not None:
        _evaluate_log(opened, log, delay_seconds, as_json)
        return
    if not opened.card.quality:
        raise SpecError(f"{bundle} was exported without held-out rows, so name a --log")
    split = "test" if "test" in opened.card.quality else "valid"
    quality = opened.card.quality[split]
    if as_json:
        typer.echo(orjson.dumps({"model": opened.version, "split": split, **quality.model_dump()}))
    else:
        print_quality({opened.card.model: {split: quality}})


def _seconds(delay: str) -> float:
    try:
        return 0.0 if delay in ("0", "0s", "0m") else seconds_of(delay)
    except ValueError as error:
        raise SpecError(f"--delay: {error}") from error


def _evaluate_log(bundle: "Bundle", pattern: str, delay_seconds: float | None, as_json: bool) -> None:
    from coldrank_training.data.caveats import caveats
    from coldrank_training.data.dataset import load_log
    from coldrank_training.evaluate import measure

    if delay_seconds is not None and not bundle.spec.data.time:
        raise SpecError("--replay needs the time of each row, and the bundle's spec has no data.time")
    log = load_log(bundle.spec, pattern, bundle.snapshot.users, bundle.snapshot.items)
    found = measure(bundle, log, delay_seconds)
    warnings = [*caveats(bundle.spec, bundle.snapshot.origin, log, pattern), *found.warnings]
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
    if as_json:
        reply: dict[str, Any] = {"model": bundle.version, "split": "log", "rows": len(log), **found.model}
        reply |= {"before_refit": False, "popularity": found.popularity, "catalog": found.catalog}
        reply |= {"replay_delay_s": delay_seconds} | ({"warnings": warnings} if warnings else {})
        typer.echo(orjson.dumps(reply))
        return
    lines = {bundle.card.model: found.model} | ({"popularity": found.popularity} if bundle.snapshot.activity else {})
    print_figures([(name, "log", figures | {"rows": len(log)}) for name, figures in lines.items()])
    if found.catalog and (users := found.catalog["users"]):
        eligible = found.catalog["eligible_users"]
        whom = f"the {users:,}" if users == eligible else f"a random {users:,} of the {eligible:,}"
        typer.echo(f"Recall and NDCG rank all {found.catalog['items']:,} items for {whom} known users with a positive.")
