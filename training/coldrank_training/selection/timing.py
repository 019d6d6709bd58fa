"""Exporting a model, serving it, and timing whole requests against a budget."""

import copy
import json
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path

from coldrank.bench.measure import Plan, Target, bodies_for
from coldrank.bench.server import serving
from coldrank.bundle.assets import Assets
from coldrank.bundle.sample import Sample
from coldrank.engines.base import Device, usable_cores
from coldrank_export.writer import write_bundle
from coldrank_training.fitting.progress import Progress
from coldrank_training.models.network import Network
from coldrank_training.selection.record import MARGIN, Budget, Timing

_PROBES_PER_LOAD = 4  # the budget's own load decides, so it runs this many times as long as a probe of the search
_FINAL = 2.5  # times as long


class _Measured(Timing):
    device: str


@dataclass
class Stopwatch:
    """It must be called while nothing trains."""

    budget: Budget
    device: Device
    sample: Sample
    progress: Progress
    seconds: float  # of one probe
    hardware: str = ""

    def time(self, kind: str, model: Network, assets: Assets, *, final: bool = False) -> Timing:
        """Cost does not depend on the weights, so a shape is timed once, and once more if it is `final`."""
        seconds = self.seconds * (_FINAL if final else 1)
        shape = kind, list(assets.encoder.features), assets.spec.model.hidden
        step = self.progress.step("timings", *shape, self.budget.model_dump(), self.device, seconds)
        measured = self.progress.remember(step, _Measured, lambda: self._measure(kind, model, assets, seconds))
        self.hardware = f"{measured.device}, {usable_cores()} {platform.machine()} cores shared with the load generator"
        return Timing(**measured.model_dump(exclude={"device"}))

    def _measure(self, kind: str, model: Network, assets: Assets, seconds: float) -> _Measured:
        budget = self.budget
        with tempfile.TemporaryDirectory(dir=self.progress.path) as folder:
            bundle = Path(folder, "bundle")
            write_bundle(bundle, kind, copy.deepcopy(model), assets, self.sample, {})
            with serving(bundle, ["--device", self.device]) as server:
                target = Target(server, bodies_for(bundle, budget.candidates))
                search = target.measure(Plan.of(budget.p99_ms, None, seconds))
                keeps_up = search.capacity_qps >= MARGIN * budget.qps
                limit_ms, lasting = budget.p99_ms / MARGIN, _PROBES_PER_LOAD * seconds
                if keeps_up and budget.enforced:
                    point = target.steady(budget.qps, Plan.of(limit_ms, None, lasting))
                else:
                    point = target.at(budget.qps, limit_ms, lasting, give_up=not keeps_up)
                device = json.loads(server.call("/model")[1])["device"]
        return _Measured(
            p50_ms=point.p50_ms,
            p99_ms=point.p99_ms,
            usable_qps=search.usable_qps,
            capacity_qps=search.capacity_qps,
            fits=keeps_up and point.passed,
            device=device,
        )
