"""The commands that need no torch. Each imports its heavy modules only when it runs."""

import typer

from coldrank.commands.serve import serve


def register(app: typer.Typer) -> None:
    app.command()(serve)
