"""Model swaps under half the usable load."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import common
import numpy as np

from coldrank.bundle.bundle import BUNDLE, Bundle
from coldrank.bundle.folder import Draft
from coldrank.bundle.registry import ModelRegistry

parser = common.parser(__doc__)
common.add_load_options(parser)
parser.add_argument("--swaps", type=int, default=50)
parser.add_argument("--every", type=float, default=3, help="Seconds")
options = parser.parse_args()
bundle = options.bundle or common.built(options.folder)[1]

with common.scratch() as (models, state):
    registry = ModelRegistry.create(models)
    first, second = registry.publish(bundle), registry.publish(bundle)
    card = registry.folder(second) / "card.json"
    card.write_text(json.dumps(json.loads(card.read_text())) + "\n")  # the same model under another id
    Draft(card.parent, BUNDLE).seal()
    ids = [Bundle(registry.folder(number)).version for number in (first, second)]
    with common.live_server(models, state) as (server, client), ThreadPoolExecutor(1) as pool:
        qps = common.usable_qps(server, bundle, options) / 2
        arrivals, memory = common.steady(qps, options.swaps * options.every), []
        target = common.target_of(server, bundle, options.candidates)
        calm = target.latencies_ms(arrivals)
        load, started = pool.submit(target.latencies_ms, arrivals), time.monotonic()
        for turn in range(options.swaps):
            time.sleep(max(started + (turn + 0.3) * options.every - time.monotonic(), 0))
            memory.append(common.resident_mb(server))
            (models / ".next").write_text(json.dumps({"pinned": (first, second)[turn % 2]}))
            (models / ".next").replace(models / "models.json")  # `pin` would spend the generator's CPU on checksums
            while client.get("/readyz").json()["model"] != ids[turn % 2]:
                time.sleep(0.1)
        swapping = load.result()

common.print_row(
    {
        "Swaps": options.swaps,
        "QPS": f"{qps:,.0f}",
        "Requests": f"{len(swapping):,}",
        "Failed": np.isinf(swapping).sum(),
        "p99 ms, steady": f"{common.p99(calm):.1f}",
        "swapping": f"{common.p99(swapping):.1f}",
        "Ratio": f"{common.p99(swapping) / common.p99(calm):.2f}",
        "MiB, by fifths": common.by_fifths(memory),
    }
)
