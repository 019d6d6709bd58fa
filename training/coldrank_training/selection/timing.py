"""Exporting a model, serving it, and measuring whole requests against a budget."""

import copy
import json
import platform
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from coldrank.bench.measure import Plan, Point, Target, bodies_for
from coldrank.bench.server import serving
from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.engines.base import Device, usable_cores
from coldrank.spec import Strict
from coldrank_export.writer import write_bundle
from coldrank_training.fitting.progress import Progress
from coldrank_training.models.network import Network
from coldrank_training.selection.cost_limit import CostLimit
from coldrank_training.selection.record import MARGIN, Budget, Cost, Timing

_PROBES_PER_LOAD = 4  # the budget's own load decides, so it runs this many times as long as a probe of the search
_FINAL = 2.5  # times as long again, for the model that is to be kept
_TRIES = 3  # that a load has to fail before that counts. A try that the generator spoilt counts as half


class _Measured(Strict):
    cost: Cost
    device: str


@dataclass
class ModelTimer:
    """It must be called while nothing trains. What it measures is kept in `progress`."""

    budget: Budget
    device: Device
    sample: Sample
    progress: Progress
    seconds: float  # of one probe
    hardware: str = ""
    _limit: CostLimit = field(default_factory=CostLimit)

    def cost(self, model: Network, snapshot: FeatureSnapshot, native_path: str | None = None) -> Cost:
        """A COLD's CPU per request, and whether it meets the budget.

        Weights change the cost only through the precision that they allow. So an untrained model will do, if it is
        served on the `native_path` of a trained one.
        """

        def measure(target: Target) -> Cost:
            target.warm_up(self.seconds)
            flat_out = target.flat_out(self.seconds)
            cpu_ms = flat_out.cpu_ms_per_request
            if _served(target)["device"] == "cpu" and (fits := self._limit.verdict(cpu_ms)) is not None:
                return Cost(cpu_ms_per_request=cpu_ms, fits=fits)
            return self._under_load(target, cpu_ms, flat_out.qps, None, _PROBES_PER_LOAD * self.seconds, _TRIES)

        return self._noted(self._remembered("cost", "cold", model, snapshot, measure, native_path))

    def confirm(self, model: Network, snapshot: FeatureSnapshot) -> Cost:
        """The long load test of the COLD that is to be kept, with its final weights."""
        tries = _TRIES if self.budget.enforced else 1
        cost = self._remembered("final", "cold", model, snapshot, lambda target: self._whole(target, _FINAL, tries))
        return self._noted(cost)

    def time(self, kind: str, model: Network, snapshot: FeatureSnapshot) -> Timing | None:
        """For a line of the table, which decides nothing."""
        return self._remembered("table", kind, model, snapshot, lambda target: self._whole(target, 1, 1)).timing

    def _noted(self, cost: Cost) -> Cost:
        if cost.timing:
            self._limit.note(cost.cpu_ms_per_request, cost.fits)
        return cost

    def _remembered(
        self,
        purpose: str,
        kind: str,
        model: Network,
        snapshot: FeatureSnapshot,
        measure: Callable[[Target], Cost],
        native_path: str | None = None,
    ) -> Cost:
        shape = kind, list(snapshot.encoder.features), snapshot.spec.model.hidden, native_path
        step = self.progress.step("timings", purpose, *shape, self.budget.model_dump(), self.device, self.seconds)
        options = ["--device", self.device, *(["--native-path", native_path] if native_path else [])]

        def serve_and_measure() -> _Measured:
            with tempfile.TemporaryDirectory(dir=self.progress.path) as folder:
                write_bundle(bundle := Path(folder, "bundle"), kind, copy.deepcopy(model), snapshot, self.sample, {})
                with serving(bundle, options) as server:
                    target = Target(server, bodies_for(bundle, self.budget.candidates))
                    return _Measured(cost=measure(target), device=_served(target)["device"])

        measured = self.progress.remember(step, _Measured, serve_and_measure)
        self.hardware = f"{measured.device}, {usable_cores()} {platform.machine()} cores shared with the load generator"
        return measured.cost

    def _whole(self, target: Target, longer: float, tries: int) -> Cost:
        search = target.measure(Plan.of(self.budget.p99_ms, None, longer * self.seconds))
        cpu_ms, lasting = search.cpu_ms_per_request, _PROBES_PER_LOAD * longer * self.seconds
        return self._under_load(target, cpu_ms, search.capacity_qps, search.usable_qps, lasting, tries)

    def _under_load(
        self, target: Target, cpu_ms: float, capacity: float, usable: float | None, seconds: float, tries: float
    ) -> Cost:
        """The best try counts: a pause of the machine can make a fast model fail, but never a slow one pass."""
        needed, points = MARGIN * self.budget.qps, list[Point]()
        hopeless = needed * cpu_ms > 1000 * usable_cores()
        while True:
            point = target.at(self.budget.qps, self.budget.p99_ms / MARGIN, seconds, give_up=capacity < needed)
            points.append(point)
            best = min(points, key=lambda each: each.miss_share)
            fits, tries = best.passed and capacity >= needed, tries - (0.5 if point.generator_bound else 1)
            if fits or hopeless or tries <= 0:
                break
            if capacity < needed:
                capacity = max(capacity, target.flat_out(self.seconds).qps)
        timing = Timing(
            p50_ms=best.p50_ms,
            p99_ms=best.p99_ms,
            usable_qps=usable,
            capacity_qps=capacity,
            cpu_ms_per_request=cpu_ms,
            native_path=_served(target)["native_path"],
            fits=fits,
        )
        return Cost(cpu_ms_per_request=cpu_ms, fits=fits, timing=timing)


def _served(target: Target) -> dict[str, str]:
    described: dict[str, str] = json.loads(target.server.call("/model")[1])
    return described
