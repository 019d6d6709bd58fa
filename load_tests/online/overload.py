"""A burst at three times the usable load, between two spells at half of it. The limit is each request's deadline."""

import time
from concurrent.futures import ThreadPoolExecutor

import common
import numpy as np

from coldrank.bench.server import serving

parser = common.parser(__doc__)
common.add_load_options(parser)
parser.add_argument("--seconds", type=float, default=20, help="Of the burst")
options = parser.parse_args()
bundle, burst, calm = options.bundle or common.built(options.folder)[1], options.seconds, 6

with serving(bundle) as server, ThreadPoolExecutor(1) as pool:
    qps = common.usable_qps(server, bundle, options)
    half = common.steady(qps / 2, calm)
    arrivals = np.r_[half, calm + common.steady(3 * qps, burst), calm + burst + half]
    load = pool.submit(common.target_of(server, bundle, options.candidates, options.limit_ms).latencies_ms, arrivals)
    checks, memory = [], []
    while not load.done():
        started = time.monotonic()
        status, _ = server.call("/healthz")
        checks.append(time.monotonic() - started if status == 200 else np.inf)
        memory.append(common.resident_mb(server))
        time.sleep(0.25)
    latency = load.result()

timely, ended = latency <= options.limit_ms, calm + burst
during = timely[(arrivals > calm) & (arrivals <= ended)].sum() / burst
common.print_row(
    {
        "Usable QPS": f"{qps:,.0f}",
        "Timely at 3x": f"{during:,.0f}",
        "Share": f"{during / qps:.0%}",
        "Missed before": f"{1 - timely[arrivals <= calm].mean():.1%}",
        "2 s after": f"{1 - timely[arrivals > ended + 2].mean():.1%}",
        "Slowest health check": f"{1000 * max(checks):.0f} ms",
        "MiB, by fifths": common.by_fifths(memory),
    }
)
