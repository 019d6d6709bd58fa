"""One query over many machines, on Ray Serve. Importing this package does not import Ray."""

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from coldrank.cluster.settings import ClusterSettings
from coldrank.errors import SpecError, explain

if TYPE_CHECKING:
    from ray.serve import Application


def build(arguments: dict[str, Any]) -> "Application":
    """The application builder: `serve run coldrank.cluster:build bundle=/models replicas=4`."""
    if theirs := sorted(arguments.keys() & {"host", "port", "drain_s"}):
        raise SpecError(f"{theirs[0]}: Serve's proxy takes the connections, so set this in Serve's own options")
    try:
        settings = ClusterSettings.model_validate(arguments)
    except ValidationError as error:
        raise SpecError(explain(error)) from None  # pydantic's own text quotes the arguments, and so a password
    from coldrank.cluster.application import application

    return application(settings)
