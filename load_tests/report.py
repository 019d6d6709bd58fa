"""Measure the reference workload, and print the tables of docs/performance.md. It needs a quiet machine."""

import argparse
import os
import platform
import re
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path

import candidate_costs
import content_costs
import costs
import live_costs
import onnxruntime
import peer_servers
import throughput
from reference import VARIANTS, build
from rig import CORES, Rig

from coldrank.bench.measure import SECONDS, Plan
from coldrank.bench.tables import markdown
from coldrank.errors import ColdrankError

SECTIONS = {
    section.__name__: section
    for section in (
        costs.floor,
        throughput.sizes,
        throughput.peers,
        throughput.models,
        costs.scale,
        costs.rewritten,
        live_costs.timed,
        live_costs.catalog,
        candidate_costs.candidates,
        content_costs.content,
        costs.memory,
        costs.ablation,
        throughput.locust,
    )
}


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    features = ", ".join(
        flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8") if f" {flag} " in info
    )
    return (
        f"{name[1] if name else platform.machine()}{f' ({features})' if features else ''}, {CORES} cores shared with "
        f"the load generator, Python {platform.python_version()}, ONNX Runtime {onnxruntime.__version__}, "
        f"numpy {version('numpy')}."
    )


def prepare(folder: Path, rebuild: bool) -> None:
    for name in VARIANTS:
        print(build(folder, name, rebuild=rebuild), file=sys.stderr)
    print(peer_servers.flat_model(folder, rebuild=rebuild), file=sys.stderr)
    for name in ("plain", "mlserver"):
        print(peer_servers.environment(folder, name), file=sys.stderr)
    print(peer_servers.openvino_packages(folder), file=sys.stderr)


def report(rig: Rig, names: list[str]) -> bool:
    """Whether every section ran. One that fails does not cost the others their results."""
    print(hardware(), flush=True)
    complete = True
    for name in names:
        started = time.monotonic()
        try:
            with rig.servers:
                print(f"\n### {SECTIONS[name].__doc__}\n\n{SECTIONS[name](rig)}", flush=True)
        except ColdrankError as error:
            complete = False
            print(f"error: {name}: {error}", file=sys.stderr)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    if rig.targets:
        print(f"\n### Targets\n\n{markdown(('On the reference workload', 'Target', 'Measured', ''), rig.targets)}")
    return complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out/reference"), help="Keeps bundles and environments")
    parser.add_argument("--only", action="append", choices=SECTIONS, help="Run this section; may be repeated")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="Of one probe; all other times scale with it")
    parser.add_argument("--prepare", action="store_true", help="Build all that is missing, and measure nothing")
    parser.add_argument("--rebuild", action="store_true", help="As --prepare, but export every model again")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for name in [name for name in os.environ if name.startswith("COLDRANK_")]:
        del os.environ[name]  # the servers run with their defaults
    try:
        rig = Rig(options.folder.resolve(), Plan.of(1, None, options.seconds).seconds)
        if options.prepare or options.rebuild or not options.only:
            prepare(rig.folder, options.rebuild)
        if not (options.prepare or options.rebuild or report(rig, options.only or list(SECTIONS))):
            sys.exit(1)
    except ColdrankError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
