"""The commands that need no torch. Each imports its heavy modules only when it runs."""

import typer

from coldrank.commands.bench import bench
from coldrank.commands.cluster import cluster
from coldrank.commands.consume import consume, rejected
from coldrank.commands.doctor import doctor
from coldrank.commands.events import events
from coldrank.commands.export_events import export
from coldrank.commands.models import models
from coldrank.commands.score import score
from coldrank.commands.serve import serve


def register(app: typer.Typer) -> None:
    for command in (serve, cluster, score, bench, doctor):
        app.command()(command)
    for command in (export, consume, rejected):
        events.command()(command)
    app.add_typer(models, name="models")
    app.add_typer(events, name="events")
