"""What the Ray application's hop costs, and from which size it pays: python load_tests/hop.py FOLDER

One request at a time, with ids and a top 100. FOLDER gets the reference bundles. The servers run one after another, so
that Ray's idle processes do not slow the plain ones.
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from reference import VARIANTS
from rig import CORES, Rig

from coldrank.bench.measure import Target
from coldrank.bench.server import Server
from coldrank.bench.tables import markdown

SIZES = (100, 1000, 3000, 10_000, 30_000)
MACHINES = (2, 4, 8)


def network_ms(server: Server) -> float:
    """Per candidate, by the server's own metrics. It is the only stage that is split."""
    families = text_string_to_metric_families(server.call("/metrics")[1].decode())
    values = {(each.name, each.labels.get("stage")): each.value for family in families for each in family.samples}
    return 1000 * values["coldrank_stage_seconds_sum", "network"] / values["coldrank_candidates_total", None]


def crossing(ours: dict[int, float], theirs: dict[int, float]) -> str:
    """The size from which `ours` stays the faster, interpolated between the two sizes around it."""
    gains = [(size, theirs[size] - ours[size]) for size in SIZES]
    last = max((at for at, (_, gain) in enumerate(gains) if gain <= 0), default=None)
    if last is None:
        return f"under {SIZES[0]:,}"
    if last == len(gains) - 1:
        return f"not by {SIZES[-1]:,}"
    (low, loss), (high, gain) = gains[last : last + 2]
    return rounded(low + (high - low) * -loss / (gain - loss))


def rounded(size: float) -> str:
    return f"{round(size, 1 - math.floor(math.log10(size))):,.0f}" if size >= 1 else "any size"


def measure(rig: Rig, name: str, scorers: int) -> tuple[list[list[str]], list[str]]:
    """The rows of both tables."""
    bodies = {size: rig.bodies(name, size) for size in SIZES}

    def side(command: str, flags: str) -> tuple[dict[int, float], float]:
        """The median ms by size, and the network's ms per candidate."""
        started, found = time.monotonic(), {}
        with rig.start(name, f"--timeout-ms=60000 {flags}", command=command)() as server:
            for size in SIZES:
                target = Target(server, bodies[size])
                target.flat_out(rig.seconds / 20, 1)
                found[size] = rig.burst(target, 1).p50_ms
            print(f"{name}: {command} {flags}: {time.monotonic() - started:.0f} s", file=sys.stderr)
            return found, network_ms(server)

    one, each = side("serve", "--threads=1 --drain-s=0")
    threaded, _ = side("serve", f"--threads={scorers} --drain-s=0")
    whole, _ = side("cluster", "--replicas=1")
    split, _ = side("cluster", f"--replicas={scorers} --min-part=1")

    layers, least = "-".join(map(str, VARIANTS[name].hidden)), SIZES[0]
    times = [
        [layers, f"{size:,}", *(f"{found[size]:.1f}" for found in (one, threaded, whole, split))] for size in SIZES
    ]
    hop = whole[least] - one[least]
    further = max((split[least] - whole[least] + least * each * (1 - 1 / scorers)) / (scorers - 1), 0)
    estimates = [rounded((hop + (count - 1) * further) / (each * (1 - 1 / count))) for count in MACHINES]
    costs = [f"{hop:.1f}", f"{further:.1f}", f"{1000 * each:.1f}"]
    return times, [layers, *costs, crossing(split, one), crossing(split, threaded), *estimates]


def report(measured: Sequence[tuple[list[list[str]], list[str]]], scorers: int) -> str:
    sides = ["One process, 1 thread", f"One process, {scorers} threads", "Ray, 1 scorer", f"Ray, {scorers} scorers"]
    costs = ["Hop, ms", "Each further part, ms", "Network, ms per 1,000"]
    pays = [f"Measured, against {threads}" for threads in ("1 thread", f"{scorers} threads")]
    pays += [f"Estimate, {count} machines" for count in MACHINES]
    return "\n\n".join(
        [
            f"Median ms of one request at a time, with everything on {CORES} cores:",
            markdown(["Layers", "Candidates", *sides], (row for times, _ in measured for row in times)),
            "The costs, and the candidates from which splitting is the faster:",
            markdown(["Layers", *costs, *pays], (summary for _, summary in measured)),
            "An estimate is against one thread, for R scorers with a core each: (hop + (R - 1) x further part) / "
            f"(network x (1 - 1/R)). The hop is that of {SIZES[0]} candidates on loopback; a real network adds to it.",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bundles", nargs="+", choices=VARIANTS, default=["cold", "cold-paper"])
    parser.add_argument("--seconds", type=float, default=1, help="For each size on each server")
    options, scorers = parser.parse_args(), min(max(CORES, 2), 4)
    rig = Rig(options.folder, 5 * options.seconds)  # one client's burst is a fifth of a probe
    measured = [measure(rig, name, scorers) for name in options.bundles]
    print(report(measured, scorers))


if __name__ == "__main__":
    main()
