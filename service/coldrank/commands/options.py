"""Command-line options made from a settings model."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel

Command = TypeVar("Command", bound=Callable[..., None])


def with_options(settings: type[BaseModel], but: Collection[str] = ()) -> Callable[[Command], Command]:
    """Fill a command's `**options` with a flag and a `COLDRANK_*` variable for every setting."""

    def decorate(command: Command) -> Command:
        parameters = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        for name, field in settings.model_fields.items():
            if name not in but:
                option = typer.Option(envvar=f"COLDRANK_{name.upper()}", help=field.description)
                annotation: Any = Annotated[field.annotation, option]
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(name, kind, default=field.default, annotation=annotation))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
