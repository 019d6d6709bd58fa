"""The spec that `coldrank.fit` trains."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coldrank.errors import SpecError, explain, suggest
from coldrank.s3 import is_s3
from coldrank.spec import Spec, load_spec
from coldrank_training.api.frames import AnyPath, title


def given_spec(spec: AnyPath | Spec, paths: Mapping[str, str]) -> tuple[Spec, Path]:
    """With these files in place of its own, and the folder that its paths start from."""
    if isinstance(spec, Spec):
        return changed(spec, {"data": paths}), Path()
    if not isinstance(spec, str | os.PathLike):
        raise SpecError(f"spec: expected a path or a Spec, got a {type(spec).__name__}. Pass settings as `changes`")
    whole = {role: path if is_s3(path) else str(Path(path).expanduser().absolute()) for role, path in paths.items()}
    return changed(load_spec(Path(spec)), {"data": whole}), Path(spec).parent


def check_has_its_frames(spec: Spec, roles: Iterable[str]) -> None:
    """A spec that was trained on a data frame has only its title, where it would have a path."""
    for role in roles:
        if getattr(spec.data, role) == title(role):
            argument = "log" if role == "train" else role
            raise SpecError(f"data.{role}: was a data frame, which a run does not keep. Pass one as `{argument}` again")


def changed(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """`changes` are part of a spec. A setting or a feature replaces the one of its name, and None removes that.

    A column that becomes a feature leaves `data.ignore`.
    """
    document = spec.model_dump()
    for key, value in changes.items():
        document[key] = _merged(document.get(key), value, depth=2 if key == "features" else 1)
    try:
        named = {name for section in document["features"].values() for name in section}
        document["data"]["ignore"] = [name for name in document["data"].get("ignore", ()) if name not in named]
        return Spec.model_validate(document)
    except ValidationError as error:
        raise SpecError(explain(error)) from error
    except (AttributeError, TypeError) as error:
        raise SpecError("changes: data, features and each of its sections must be mappings") from error


def _merged(old: Any, new: Any, depth: int) -> Any:
    if not depth or not isinstance(old, dict) or not isinstance(new, Mapping):
        return new
    if absent := [key for key, value in new.items() if value is None and key not in old]:
        raise SpecError(f"changes: the spec has no {absent[0]!r} to remove there{suggest(absent[0], old)}")
    merged = old | {key: _merged(old.get(key), value, depth - 1) for key, value in new.items()}
    return {key: value for key, value in merged.items() if key not in new or value is not None}
