"""The report's section on the cost of values per candidate."""

import orjson
from reference import VARIANTS
from rig import Rig

from coldrank.bench.tables import markdown


def _as_objects(body: bytes) -> bytes:
    request = orjson.loads(body)
    columns = request["items"]
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return orjson.dumps(request | {"items": rows})


def _row(rig: Rig, name: str) -> list[str]:
    server, columns = rig.serve(f"{name}-candidates"), rig.bodies(f"{name}-candidates")
    targets = {
        "plain": rig.warmed(rig.serve(name), rig.bodies(name)),
        "ids": rig.warmed(server, rig.bodies(name)),
        "columns": rig.warmed(server, columns),
        "objects": rig.warmed(server, list(map(_as_objects, columns))),
    }
    ms = rig.medians({side: rig.cpu_ms(target) for side, target in targets.items()})
    layers = "-".join(map(str, VARIANTS[name].hidden))
    rig.judge(f"CPU per request with two candidate columns, COLD {layers}", ms["columns"] / ms["plain"], 1.5)
    return [f"COLD {layers}", *(f"{each:.2f} ms, {each / ms['plain']:.2f}x" for each in ms.values())]


def candidates(rig: Rig) -> str:
    """Server CPU per request with a number and a category for each of 1,000 candidates, flat out"""
    rows = []
    for name in ("cold", "cold-64-32"):
        with rig.servers:
            rows.append(_row(rig, name))
    sides = ("A model without them", "Left out of the request", "Sent as columns", "Sent in objects")
    return markdown(("Model", *sides), rows)
