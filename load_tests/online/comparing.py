"""What a shadow and a split cost the replies, under half the usable load."""

import time

import common
import numpy as np

from coldrank.bench.tables import markdown
from coldrank.bundle.registry import ModelRegistry
from coldrank.live.opening import open_store
from coldrank.traffic.report import report

parser = common.parser(__doc__)
common.add_load_options(parser)
parser.add_argument("--seconds", type=float, default=15, help="For each row")
options = parser.parse_args()
bundle = options.bundle or common.built(options.folder)[1]

with common.scratch() as (models, state):
    registry = ModelRegistry.create(models)
    registry.publish(bundle)
    with common.live_server(models, state) as (server, client):
        qps = common.usable_qps(server, bundle, options) / 2
        arrivals, target = common.steady(qps, options.seconds), common.target_of(server, bundle, options.candidates)

        def measure(role: str, name: str) -> list[str]:
            while f'role="{role}",version=' not in client.get("/metrics").text:
                time.sleep(0.1)
            latencies, shadowed = target.latencies_ms(arrivals), ""
            if role == "shadow":
                shadow = report(registry, open_store(state)).versions[-1]
                shadowed = f"{shadow.requests / (shadow.requests + shadow.skipped):.0%}"
            times = f"{np.median(latencies):.2f}", f"{common.p99(latencies):.2f}"
            return [name, f"{qps:,.0f}", str(np.isinf(latencies).sum()), *times, shadowed]

        rows = [measure("served", "One version")]
        registry.publish(bundle, shadow=True)
        rows.append(measure("shadow", "With a shadow"))
        registry.split({"1": 50, "2": 50})
        rows.append(measure("split", "Split in halves"))

print(markdown(["", "QPS", "Failed", "p50 ms", "p99 ms", "Requests that the shadow scored"], rows))
