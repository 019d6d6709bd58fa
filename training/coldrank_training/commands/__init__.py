"""The commands that need the `train` extra. Each imports its heavy modules only when it runs."""

import typer

from coldrank_training.commands.compare import compare
from coldrank_training.commands.demo import demo
from coldrank_training.commands.evaluate import evaluate
from coldrank_training.commands.export import export
from coldrank_training.commands.init import init
from coldrank_training.commands.learn import learn
from coldrank_training.commands.select import select
from coldrank_training.commands.simulate import simulate
from coldrank_training.commands.train import train


def register(app: typer.Typer) -> None:
    for command in (demo, init, train, select, compare, export, evaluate, learn):
        app.command()(command)
    app.add_typer(simulate, name="simulate")
