"""The optional parts of an installation."""

from importlib.util import find_spec

# By extra: the packages that it adds, named as they are imported.
EXTRAS = {
    "train": ("torch", "duckdb", "onnxscript", "scipy", "matplotlib", "jinja2", "ruamel.yaml"),
    "load": ("locust",),
    "cluster": ("ray", "redis"),
    "kafka": ("confluent_kafka",),
}


def require(extra: str, purpose: str, *packages: str) -> None:
    """Raises `ModuleNotFoundError` unless these packages of an extra, or by default all of them, are installed."""
    for package in (each.partition(".")[0] for each in packages or EXTRAS[extra]):
        if find_spec(package) is None:
            problem = f"{purpose} needs {package}; install coldrank with its [{extra}] extra"
            raise ModuleNotFoundError(problem, name=package)
