"""`coldrank init`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from coldrank.errors import SpecError, explain
from coldrank.spec import Data

_TEXT = "Text files (data.csv)"


def init(
    train: Annotated[str, typer.Option(metavar="FILE", help="The click log: Parquet, CSV, TSV or JSON Lines; a glob.")],
    label: Annotated[
        str | None,
        typer.Option(metavar="COL", help="Whether the item was clicked. Without it, every row is a positive."),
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
    context: Annotated[list[str] | None, typer.Option(metavar="COL", help="Keep as context. Repeatable.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="COL", help="Make no feature of. Repeatable.")] = None,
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
    """Draft a spec from a log of clicks or purchases, and its side tables."""
    from coldrank_training.data.draft import draft_spec
    from coldrank_training.data.render import render

    if output.exists() and not force:
        raise SpecError(f"{output} exists already. Choose another -o, or replace it with --force")
    paths = {"train": train, "valid": valid, "test": test, "users": users, "items": items}
    csv = {
        "delimiter": delimiter,
        "quote": quote,
        "encoding": encoding,
        "header": header,
        "names": _listed(names),
        "decimal": decimal,
        "missing": missing or (),
        "day_first": day_first,
        "time_format": time_format,
        "time_unit": time_unit,
    }
    formats = {role: {"names": _listed(text)} for role, text in (("users", user_names), ("items", item_names)) if text}
    roles = {"label": label, "user_id": user_id, "item_id": item_id, "time": time, "request_id": request_id}
    settings = {"ignore": ignore or (), "negative_rate": negative_rate, "csv": csv, "formats": formats}
    if not label and not item_id:
        raise SpecError("give --label, or --item-id if every row of the log is a click or a purchase")
    try:
        data = Data.model_validate({**paths, **roles, **settings})
    except ValidationError as error:
        raise SpecError(explain(error)) from error
    draft = draft_spec(data, Path(), context or ())
    moved = {key: _relative(path, output.parent) for key, path in paths.items() if path}
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(render(draft, moved), encoding="utf-8")
    except OSError as error:
        raise SpecError(f"cannot write the spec {output}: {error.strerror}") from error

    for section, features in draft.spec.features:
        if features:
            typer.echo(f"{section}: {', '.join(features)}")
    if draft.spec.data.formats:
        typer.echo("\nHow the files are written (data.formats):")
    for role, format in draft.spec.data.formats.items():
        typer.echo(f"  {role}: {format.model_dump_json(exclude_defaults=True)}")
    for title, remarks in (("Check these", draft.notes), ("Set aside", draft.ignored)):
        if remarks:
            typer.echo(f"\n{title}:")
        for remark in dict.fromkeys(remarks.values()):
            typer.echo(f"  {', '.join(name for name in remarks if remarks[name] == remark)}\n      {remark}")
    if not label:
        typer.echo("\nThere is no --label, so every row counts as a positive, and training draws the negatives.")
    if draft.possible_labels:
        typer.echo(
            f"Did you forget --label? These columns look like labels: {', '.join(draft.possible_labels)}.\n"
            "If the log also has items that were shown and not chosen, name the column that tells them apart."
        )
    if not draft.spec.features.item:
        typer.echo(
            "\nNo column describes the item, so all the candidates of a request would get one score.\n"
            "Give --item-id, or move the item's columns under features.item in the spec."
        )
    typer.echo(f"\nWrote {output}. Next: coldrank train {shlex.quote(str(output))} -o run")


def _listed(names: str | None) -> list[str] | None:
    return [name.strip() for name in names.split(",")] if names else None


def _relative(pattern: str, folder: Path) -> str:
    """A path as seen from the spec's folder. Links to folders are followed first, or `..` could lead elsewhere."""
    path = Path(pattern).expanduser()
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
