"""`coldrank init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from coldrank.errors import SpecError

_TEXT = "Text files (data.csv)"


def init(
    train: Annotated[
        list[str],
        typer.Option(metavar="FILE", help="The log: Parquet, CSV, TSV or JSON Lines. It may be a glob. Repeatable."),
    ],
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL",
            help="Whether the item was clicked. Repeat it for further objectives. Without it, every row is a positive.",
        ),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The spec to write.")] = Path("spec.yaml"),
    valid: Annotated[str | None, typer.Option(metavar="FILE", help="A validation log; else cut from --train.")] = None,
    test: Annotated[str | None, typer.Option(metavar="FILE", help="A test log.")] = None,
    users: Annotated[str | None, typer.Option(metavar="FILE", help="A table with one row per user.")] = None,
    items: Annotated[str | None, typer.Option(metavar="FILE", help="A table with one row per item.")] = None,
    user_id: Annotated[str | None, typer.Option(metavar="COL", help="The user's id.")] = None,
    item_id: Annotated[str | None, typer.Option(metavar="COL", help="The item's id.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COL", help="When the item was shown.")] = None,
    request_id: Annotated[str | None, typer.Option(metavar="COL", help="Shared by the rows shown together.")] = None,
    position: Annotated[str | None, typer.Option(metavar="COL", help="The slot that the item was shown in.")] = None,
    teacher_column: Annotated[
        str | None, typer.Option(metavar="COL", help="Your ranker's score. Rows that have it need no label.")
    ] = None,
    candidate: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="Sent for each item of a request. Repeatable.")
    ] = None,
    context: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="Sent with each request, such as a device. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COL", help="A column that is no feature. Repeatable.")
    ] = None,
    negative_rate: Annotated[float, typer.Option(help="The share of the negatives that the log kept.")] = 1.0,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing spec.")] = False,
    delimiter: Annotated[str | None, typer.Option(help=r"Between fields; \t is a tab.", rich_help_panel=_TEXT)] = None,
    quote: Annotated[str, typer.Option(help="Around fields; '' for none.", rich_help_panel=_TEXT)] = '"',
    encoding: Annotated[str, typer.Option(help="Such as cp1252 or utf-16.", rich_help_panel=_TEXT)] = "utf-8",
    header: Annotated[
        bool, typer.Option(help="Without one, the log's columns are column0, column1...", rich_help_panel=_TEXT)
    ] = True,
    names: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The columns of a log with no header.", rich_help_panel=_TEXT)
    ] = None,
    user_names: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The same for --users.", rich_help_panel=_TEXT)
    ] = None,
    item_names: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The same for --items.", rich_help_panel=_TEXT)
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark: '.' or ','.", rich_help_panel=_TEXT)] = None,
    missing: Annotated[
        list[str] | None, typer.Option(help="Text that means no value. Repeatable.", rich_help_panel=_TEXT)
    ] = None,
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2024.", rich_help_panel=_TEXT)
    ] = None,
    time_format: Annotated[
        str | None, typer.Option(help="A strptime pattern for --time.", rich_help_panel=_TEXT)
    ] = None,
    time_unit: Annotated[
        str | None, typer.Option(help="s, ms, us or ns, if --time does not count from 1970.", rich_help_panel=_TEXT)
    ] = None,
) -> None:
    """Draft a spec, which lists the features, from your log.

    The log has a row for each item that was shown, or just the clicks or purchases. Read the guesses that this prints.
    """
    options = {name: value for name, value in locals().items() if name not in ("output", "force")}
    from coldrank_training.data.init import InitOptions, described, draft_of, write_draft

    if output.exists() and not force:
        raise SpecError(f"{output} exists already. Choose another -o, or replace it with --force")
    draft = draft_of(InitOptions.of(**options | {"train": train if len(train) > 1 else train[0]}))
    write_draft(draft, output)
    typer.echo(described(draft))
    typer.echo(f"\nWrote {output}. Next: coldrank train {shlex.quote(str(output))} -o run")
