"""`coldrank cluster`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from coldrank.cluster.settings import ClusterSettings
from coldrank.commands.options import with_options
from coldrank.http.settings import SECRETS

_BUNDLE = typer.Argument(envvar="COLDRANK_BUNDLE", help="A bundle or MODELS folder, at this path on every node")
_ADDRESS = typer.Option(metavar="HOST:PORT", help="The Ray cluster to join (default: start one on this machine)")


@with_options(ClusterSettings, but=("bundle", "drain_s", *SECRETS))
def cluster(
    bundle: Annotated[Path, _BUNDLE],
    address: Annotated[str | None, _ADDRESS] = None,
    route: Annotated[str, typer.Option(help="The path under which the application is served")] = "/",
    **options: Any,
) -> None:
    """Serve on Ray, with each request split over replicas. One machine is better off with `serve`.

    It runs until it is stopped, and then removes the application. The tokens are those of `serve`.
    """
    from coldrank.cluster.launch import launch

    launch(ClusterSettings(bundle=bundle, **options), address, route)
