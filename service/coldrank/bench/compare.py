"""Several bundles at several sizes of request, measured in the same way."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from coldrank.bench.measure import Measurement, Plan, Point, Target, bodies_for
from coldrank.bench.requests import Form
from coldrank.bench.server import serving
from coldrank.spec import Strict

_CURVE = (0.25, 0.5, 0.75)  # shares of the usable load; the search itself stays near the top


class Case(Strict):
    bundle: str
    model: str
    version: str
    device: str
    engine: str
    native_path: str | None
    candidates: int


class Searched(Measurement, Case):
    pass


class Offered(Point, Case):
    limit_ms: float
    memory_mb: float


def compare(
    bundles: Sequence[Path],
    sizes: Sequence[int],
    plan: Plan,
    *,
    form: Form = "ids",
    serve_options: Sequence[str] = (),
    curve: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> list[Searched | Offered]:
    """One result per bundle and size: a search, or with `plan.at_qps` that load alone. One server runs at a time."""
    bodies = {(bundle, size): bodies_for(bundle, size, form) for bundle in bundles for size in sizes}
    results: list[Searched | Offered] = []
    for bundle in bundles:
        progress(f"Starting {bundle}")
        with serving(bundle, serve_options) as server:
            served = json.loads(server.call("/model")[1])
            about = {"bundle": str(bundle)} | {
                key: served[key] for key in ("model", "version", "device", "engine", "native_path")
            }
            for size in sizes:
                progress(f"Measuring {bundle} at {size:,} candidates")
                target, case = Target(server, bodies[bundle, size]), about | {"candidates": size}
                if plan.at_qps:
                    target.warm_up(plan.seconds)
                    point = target.steady(plan.at_qps, plan)
                    results.append(Offered(**case, **dict(point), limit_ms=plan.limit_ms, memory_mb=server.memory_mb()))
                    continue
                found = target.measure(plan)
                loads = [share * (found.usable_qps or found.capacity_qps) for share in _CURVE] if curve else []
                points = found.points + [target.at(qps, plan.limit_ms, plan.seconds) for qps in loads]
                results.append(Searched(**case, **dict(found) | {"points": points}))
    return results
