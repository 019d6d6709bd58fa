"""A drafted spec as YAML, with its reasons as comments."""

import re
from typing import Any

import yaml

from coldrank_training.data.draft import Draft

_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off|y|n)$)(?:[A-Za-z_]|\.{0,2}/)[A-Za-z0-9_./-]*")


def render(draft: Draft, paths: dict[str, str]) -> str:
    """`paths` holds the files of the `data` section, as seen from where the spec will be."""
    lines = [
        "# Drafted by `coldrank init`. Check the kinds and the ignored columns, then run `coldrank train`.",
        "data:",
    ]
    for key, value in draft.spec.data.model_dump(exclude_defaults=True, exclude={"ignore"}).items():
        lines.append(f"  {key}: {_flow(paths.get(key, value))}")
    if draft.ignored:
        lines.append("  ignore:")
        lines += [f"    - {_flow(name)}  # {reason}" for name, reason in draft.ignored.items()]
    lines.append("features:")
    previous = None
    for section, name, feature in draft.spec.features.placed():
        if section != previous:
            lines.append(f"  {section}:")
            previous = section
        note = f"  # {draft.notes[name]}" if name in draft.notes else ""
        lines.append(f"    {_flow(name)}: {_flow(feature.model_dump(exclude_defaults=True))}{note}")
    return "\n".join(lines) + "\n"


def _flow(value: Any) -> str:
    """A value on one line. Text is quoted unless every YAML reader takes it for text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=2**30).strip()
