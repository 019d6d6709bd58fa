"""Exporting a model, serving it, and timing whole requests against a budget."""

import copy
import json
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from coldrank.bench.measure import Plan, Target, bodies_for
from coldrank.bench.server import serving
from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.engines.base import Device, usable_cores
from coldrank.ranker import Ranker
from coldrank_export.writer import write_bundle
from coldrank_training.fitting.progress import Progress
from coldrank_training.models.network import Network
from coldrank_training.selection.record import MARGIN, Budget, Timing

_PROBES_PER_LOAD = 4  # the budget's own load decides, so it runs this many times as long as a probe of the search
_FINAL = 2.5  # times as long


class _Measured(Timing):
    device: str


@dataclass
class ModelTimer:
    """It must be called while nothing trains."""

    budget: Budget
    device: Device
    sample: Sample
    progress: Progress
    seconds: float  # of one probe
    hardware: str = ""

    def time(self, kind: str, model: Network, snapshot: FeatureSnapshot, *, final: bool = False) -> Timing:
        """A shape is timed once, and once more if it is `final`."""
        return self._remembered(kind, snapshot, final, None, lambda: self._exported(kind, model, snapshot))

    def confirm(self, kind: str, model: Network, snapshot: FeatureSnapshot, timing: Timing) -> Timing:
        """A shape's final timing, for these very weights.

        Weights change the cost in one way only: they decide how narrow a precision the native engine can use.
        """
        with self._exported(kind, model, snapshot) as bundle:
            with Ranker(bundle, device=self.device) as ranker:
                path = ranker.engine.native_path
            if path == timing.native_path:
                return timing
            return self._remembered(kind, snapshot, True, path, lambda: nullcontext(bundle))

    @contextmanager
    def _exported(self, kind: str, model: Network, snapshot: FeatureSnapshot) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.progress.path) as folder:
            yield write_bundle(
                Path(folder, "bundle"), kind, copy.deepcopy(model), snapshot, self.sample, {}
            ).folder.path

    def _remembered(
        self,
        kind: str,
        snapshot: FeatureSnapshot,
        final: bool,
        path: str | None,
        bundle: Callable[[], AbstractContextManager[Path]],
    ) -> Timing:
        seconds = self.seconds * (_FINAL if final else 1)
        shape = kind, list(snapshot.encoder.features), snapshot.spec.model.hidden, path
        step = self.progress.step("timings", *shape, self.budget.model_dump(), self.device, seconds)

        def measure() -> _Measured:
            with bundle() as exported:
                return self._measure(exported, seconds)

        measured = self.progress.remember(step, _Measured, measure)
        self.hardware = f"{measured.device}, {usable_cores()} {platform.machine()} cores shared with the load generator"
        return Timing(**measured.model_dump(exclude={"device"}))

    def _measure(self, bundle: Path, seconds: float) -> _Measured:
        budget = self.budget
        with serving(bundle, ["--device", self.device]) as server:
            target = Target(server, bodies_for(bundle, budget.candidates))
            search = target.measure(Plan.of(budget.p99_ms, None, seconds))
            keeps_up = search.capacity_qps >= MARGIN * budget.qps
            limit_ms, lasting = budget.p99_ms / MARGIN, _PROBES_PER_LOAD * seconds
            if keeps_up:
                point = target.steady(budget.qps, Plan.of(limit_ms, None, lasting))
            else:
                point = target.at(budget.qps, limit_ms, lasting, give_up=True)
            served = json.loads(server.call("/model")[1])
        return _Measured(
            p50_ms=point.p50_ms,
            p99_ms=point.p99_ms,
            usable_qps=search.usable_qps,
            capacity_qps=search.capacity_qps,
            cpu_ms_per_request=search.cpu_ms_per_request,
            native_path=served["native_path"],
            fits=keeps_up and point.passed,
            device=served["device"],
        )
