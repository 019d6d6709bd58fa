"""`coldrank serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from coldrank.commands.options import with_options
from coldrank.http.settings import SECRETS, Settings

_BUNDLE = typer.Argument(envvar="COLDRANK_BUNDLE", help="What `coldrank export` or `coldrank learn` wrote")


@with_options(Settings, but=("bundle", *SECRETS))
def serve(bundle: Annotated[Path, _BUNDLE], **options: Any) -> None:
    """Serve a bundle over HTTP, or follow the versions in a MODELS folder.

    Writes need --state and the variable COLDRANK_TOKEN. With COLDRANK_SCORE_TOKEN, scoring needs a token too.
    """
    from coldrank.http.server import serve

    serve(Settings(bundle=bundle, **options))
