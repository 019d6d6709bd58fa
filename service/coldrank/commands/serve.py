"""`coldrank serve`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from coldrank.http.settings import SECRETS, Settings


def serve(**options: Any) -> None:
    """Serve a bundle over HTTP, or follow the versions in a MODELS folder.

    Writes need --state and the variable COLDRANK_TOKEN. With COLDRANK_SCORE_TOKEN, scoring needs a token too.
    """
    from coldrank.http.server import serve

    serve(Settings(**options))


def _parameters() -> list[inspect.Parameter]:
    """A flag and a variable for every setting."""
    argument = typer.Argument(envvar="COLDRANK_BUNDLE", help="What `coldrank export` or `coldrank learn` wrote")
    parameters = [inspect.Parameter("bundle", inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[Path, argument])]
    for name, field in Settings.model_fields.items():
        if name not in ("bundle", *SECRETS):
            option = typer.Option(envvar=f"COLDRANK_{name.upper()}", help=field.description)
            annotation = Annotated[field.annotation, option]  # type: ignore[name-defined]
            parameters.append(parameters[0].replace(name=name, default=field.default, annotation=annotation))
    return parameters


serve.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters()}
