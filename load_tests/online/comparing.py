"""What a shadow and a split cost the replies, under half the usable load."""

import time

import common
import numpy as np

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

        def measure(role: str, name: str) -> None:
            while f'role="{role}",version=' not in client.get("/metrics").text:
                time.sleep(0.1)
            latencies, shadowed = target.latencies_ms(arrivals), ""
            if role == "shadow":
                shadow = report(registry, open_store(state)).versions[-1]
                shadowed = f"{shadow.requests / (shadow.requests + shadow.skipped):.0%}"
            common.print_row(
                {
                    "": name,
                    "QPS": f"{qps:,.0f}",
                    "Failed": np.isinf(latencies).sum(),
                    "p50 ms": f"{np.median(latencies):.2f}",
                    "p99 ms": f"{common.p99(latencies):.2f}",
                    "Requests that the shadow scored": shadowed,
                }
            )

        measure("served", "One version")
        registry.publish(bundle, shadow=True)
        measure("shadow", "With a shadow")
        registry.split({"1": 50, "2": 50})
        measure("split", "Split in halves")
