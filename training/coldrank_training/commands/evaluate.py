"""`coldrank evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from coldrank.errors import SpecError
from coldrank_training.commands.common import print_quality


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="What `coldrank export` wrote.")],
    log: Annotated[str | None, typer.Option(metavar="FILE", help="A log to score.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a bundle on a log. Without one, print what export measured with it on the run's held-out rows."""
    from coldrank.bundle.bundle import Bundle

    opened, notes = Bundle(bundle), []
    if log is not None:
        from coldrank_export.offline import score_rows
        from coldrank_training.data.caveats import caveats
        from coldrank_training.data.dataset import load_log
        from coldrank_training.metrics import Evaluator

        rows = load_log(opened.spec, log, opened.snapshot.users, opened.snapshot.items)
        split, quality = "log", Evaluator.of(rows, opened.spec)(score_rows(opened, rows.columns, len(rows)))
        notes = caveats(opened.spec, opened.snapshot.origin, rows, log)
    elif opened.card.quality:
        split = "test" if "test" in opened.card.quality else "valid"
        quality = opened.card.quality[split]
    else:
        raise SpecError(f"{bundle} was exported without held-out rows, so name a --log")
    for note in notes:
        typer.echo(f"Warning: {note}", err=True)
    if as_json:
        import orjson

        typer.echo(
            orjson.dumps(
                {"model": opened.version, "split": split, **quality.model_dump()}
                | ({"warnings": notes} if notes else {})
            )
        )
    else:
        print_quality({opened.card.model: {split: quality}})
