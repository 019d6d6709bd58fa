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
    load = pool.submit(common.offer, server, bundle, options.candidates, arrivals, options.limit_ms)
    checks, memory = [], []
    while not load.done():
        started = time.monotonic()
        status, _ = server.call("/healthz")
        checks.append(time.monotonic() - started if status == 200 else np.inf)
        memory.append(server.process.memory_info().rss / 2**20)
        time.sleep(0.25)
    latency = load.result()

timely, ended = latency <= options.limit_ms, calm + burst
during = timely[(arrivals > calm) & (arrivals <= ended)].sum() / burst
print("| Usable QPS | Timely at 3x | Share | Missed before | 2 s after | Slowest health check | MiB, by fifths |")
print("|---" * 7 + "|")
print(
    f"| {qps:,.0f} | {during:,.0f} | {during / qps:.0%} | {1 - timely[arrivals <= calm].mean():.1%} "
    f"| {1 - timely[arrivals > ended + 2].mean():.1%} | {1000 * max(checks):.0f} ms "
    f"| {', '.join(f'{part.max():.0f}' for part in np.array_split(memory, 5))} |"
)
