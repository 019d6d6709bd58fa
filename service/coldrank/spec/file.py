"""Reading a spec from YAML."""

from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from coldrank.errors import SpecError, explain
from coldrank.spec.features import SECTIONS
from coldrank.spec.root import Spec

_MAY_BE_BLANK = (*SECTIONS, "model", "train", "ignore", "csv", "formats", "objectives")


class _Loader(yaml.SafeLoader):
    """Keeps scalars as text, so that a column named `on` or `007` stays itself, and refuses a repeated key."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        return {key: value for key, value in mapping.items() if value is not None or key not in _MAY_BE_BLANK}


def load_spec(path: Path) -> Spec:
    try:
        with path.open("rb") as file:
            document = yaml.load(file, _Loader)
    except OSError as error:
        raise SpecError(f"cannot read the spec {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise SpecError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise SpecError(f"{path} must be a mapping with the keys data and features; `coldrank init` drafts one")
    try:
        spec = Spec.model_validate(document)
    except ValidationError as error:
        raise SpecError(f"{path}: {explain(error)}") from error
    if spec.data.exact_accents:
        raise SpecError(f"{path}: data.exact_accents only marks a model that an earlier release trained; remove it")
    return spec
