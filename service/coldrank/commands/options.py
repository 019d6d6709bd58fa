"""Command-line options made from a settings model."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer

from coldrank.engines.base import ENGINE_HELP, PATH_HELP, EngineName
from coldrank.environment import PREFIX, FromEnvironment

Command = Callable[..., None]
# For the commands that score without a server. They read the server's variables, so that they score as it would.
EngineOption = Annotated[EngineName, typer.Option(envvar=f"{PREFIX}ENGINE", help=ENGINE_HELP)]
NativePathOption = Annotated[str | None, typer.Option(envvar=f"{PREFIX}NATIVE_PATH", help=PATH_HELP)]
# For the commands that score a log.
DELAY = "5m"
ReplayOption = Annotated[bool, typer.Option("--replay", help="Feed the log's events back, as to a live server.")]
DelayOption = Annotated[
    str | None, typer.Option(help=f"How late --replay feeds them back, such as 0s or 2h (default: {DELAY}).")
]


def with_options(settings: type[FromEnvironment], but: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for every setting. Its `**options` are the flags that were given, and no others."""
    fields = {name: field for name, field in settings.model_fields.items() if name not in but}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            command(**{name: value for name, value in arguments.items() if value is not None or name not in fields})

        parameters = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        for name, field in fields.items():
            default = "" if field.default is None else f"; default: {field.default}"
            option = typer.Option(help=f"{field.description}  [env var: {PREFIX}{name.upper()}{default}]")
            kind: Any = field.annotation
            annotation: Any = Annotated[kind | None, option]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
