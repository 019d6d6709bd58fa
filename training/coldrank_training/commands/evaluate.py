"""`coldrank evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from coldrank.commands.options import DelayOption, ReplayOption
from coldrank_training.commands.common import print_figures, print_quality

if TYPE_CHECKING:
    from coldrank.bundle.bundle import Bundle
    from coldrank_training.evaluate import Evaluation


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="What `coldrank export` wrote.")],
    log: Annotated[str | None, typer.Option(metavar="FILE", help="A log to score.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    by: Annotated[str | None, typer.Option(metavar="COL", help="Also measure each value of this column.")] = None,
    replay: ReplayOption = False,
    delay: DelayOption = None,
) -> None:
    """Measure a bundle on a log. Without one, print what export measured with it on the run's held-out rows."""
    from coldrank.bundle.bundle import Bundle
    from coldrank.bundle.registry import local_bundle
    from coldrank_training.evaluation.options import check_has_log, delay_of, held_out_figures

    check_has_log(log is not None, replay, by)
    opened = Bundle(local_bundle(bundle))
    delay_seconds = delay_of(opened, replay, delay)
    if log is None:
        figures = held_out_figures(opened)
        if as_json:
            typer.echo(orjson.dumps(figures))
        else:
            print_quality({opened.card.model: {figures["split"]: opened.card.quality[figures["split"]]}})
        return
    from coldrank_training.evaluate import measure

    found = measure(opened, log, delay_seconds, by)
    for warning in found.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    if as_json:
        typer.echo(orjson.dumps(found.document()))
    else:
        _print(opened, found)


def _print(bundle: "Bundle", found: "Evaluation") -> None:
    parts = [("log", found.whole), *((_title(found.by, each.value), each) for each in found.groups.values())]
    lines, model = [], bundle.card.model
    for title, each in parts:
        scorers = {model: each.model} | {f"{model}: {label}": figures for label, figures in each.objectives.items()}
        scorers |= {"popularity": each.popularity} if bundle.snapshot.activity else {}
        lines += [(name, title, figures | {"rows": each.rows}) for name, figures in scorers.items()]
    print_figures(lines)
    if found.catalog and (users := found.catalog["users"]):
        eligible = found.catalog["eligible_users"]
        whom = f"the {users:,}" if users == eligible else f"a random {users:,} of the {eligible:,}"
        typer.echo(f"Recall and NDCG rank all {found.catalog['items']:,} items for {whom} known users with a positive.")


def _title(column: str | None, value: object) -> str:
    """A value from the log must not steer the terminal."""
    text = "missing" if value is None else str(value)
    return f"{column} {text if text.isprintable() else repr(text)}"
