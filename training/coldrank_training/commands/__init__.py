"""The commands that need the `train` extra. Each imports its heavy modules only when it runs."""

import typer

from coldrank_training.commands.evaluate import evaluate
from coldrank_training.commands.export import export
from coldrank_training.commands.init import init
from coldrank_training.commands.train import train


def register(app: typer.Typer) -> None:
    for command in (init, train, export, evaluate):
        app.command()(command)
