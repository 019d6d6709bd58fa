"""`coldrank serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from coldrank.commands.options import with_options
from coldrank.http.settings import SECRETS, Settings

_BUNDLE = typer.Argument(envvar="COLDRANK_BUNDLE", help="A bundle, or a MODELS folder of versions")


@with_options(Settings, but=("bundle", *SECRETS))
def serve(bundle: Annotated[Path, _BUNDLE], **options: Any) -> None:
    """Serve a model over HTTP, until Ctrl-C or SIGTERM.

    Give it a bundle, or a MODELS folder, whose new versions it then takes up while it runs.

    Writes need --state and the variable COLDRANK_TOKEN. With COLDRANK_SCORE_TOKEN, scoring needs a token too.
    """
    from coldrank.http.server import serve

    serve(Settings(bundle=bundle, **options))
