"""Naming the NaN or the infinity for which a body was refused. Python's clients send both, and JSON has neither."""

import json
import math
from collections.abc import Iterator
from typing import Any

_LONGEST_BODY = 1 << 16  # bytes. A longer one would hold up other requests, only to be refused


def field_not_finite(body: bytes) -> str | None:
    """The first such field, such as `rank_by.sum.buy`, if the body is short and has no other fault."""
    try:
        return next(_not_finite(json.loads(body), ""), None) if len(body) <= _LONGEST_BODY else None
    except (ValueError, RecursionError):
        return None


def _not_finite(value: Any, field: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            name = key[:200].encode(errors="replace").decode()
            yield from _not_finite(inner, f"{field[:200]}.{name}" if field else name)
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from _not_finite(inner, f"{field[:200]}[{at}]")
    elif isinstance(value, float) and not math.isfinite(value):
        yield field
