"""The `coldrank` command. Other packages add theirs through the entry-point group `coldrank.commands`."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer
from pydantic import ValidationError

from coldrank import commands, garbage
from coldrank.errors import ColdrankError, explain
from coldrank.extras import EXTRAS


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"coldrank {version('coldrank')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """The options that come before a command."""


def build() -> typer.Typer:
    app = typer.Typer(
        help="Pre-ranking after COLD: a click log goes in, POST /score comes out.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for entry in entry_points(group="coldrank.commands"):
        entry.load()(app)
    commands.register(app)
    return app


def main() -> None:
    garbage.start_up()
    try:
        build()(prog_name="coldrank")
    except ColdrankError as error:
        sys.exit(f"error: {error}")
    except ValidationError as error:
        sys.exit(f"error: {explain(error)}")
    except OSError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next(
            (name for name, packages in EXTRAS.items() for each in packages if each.split(".")[0] == package), None
        )
        if extra is None:
            raise
        sys.exit(f"error: this command needs {package}; install coldrank with its [{extra}] extra")
