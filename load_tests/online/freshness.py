"""Item updates a second, and the time from feedback to a served model that has learned it, with default settings."""

import time

import common
import numpy as np
import orjson

from coldrank.bundle.registry import ModelRegistry

parser = common.parser(__doc__)
parser.add_argument("--trials", type=int, default=5)
parser.add_argument("--updates", type=int, default=200_000)
options = parser.parse_args()
(run, bundle), random = common.built(options.folder), np.random.default_rng(0)


def learned(client, trial: int) -> float:
    """Two new brands, one loved and one not. They are probed on new items, where no counter can tell them apart."""
    events = [*common.traffic(random, 1000, rate=0.9), *common.traffic(random, 1000, rate=0.05)]
    events = [events[at] | {"brand": f"{trial} {at < 1000}"} for at in random.permutation(2000).tolist()]
    probe = {
        "user": {"user_id": 1},
        "items": [{"item_id": "new", "brand": f"{trial} {loved}"} for loved in (True, False)],
    }
    started = time.monotonic()
    client.post("/feedback", json={"events": events}).raise_for_status()
    while time.monotonic() < started + 120:
        loved, other = client.post("/score", json=probe).json()["scores"]
        if loved > other + 0.01:
            return time.monotonic() - started
        time.sleep(0.1)
    return float("inf")


with common.scratch() as (models, state):
    ModelRegistry.create(models).publish(bundle)
    with common.live_server(models, state) as (_, client):
        with common.learner(run, state, models):
            seconds = [learned(client, trial) for trial in range(options.trials)]
        batches = np.arange(options.updates).reshape(-1, 1000).tolist()
        bodies = [orjson.dumps({"items": common.item_rows(random, ids)}) for ids in batches]
        started = time.monotonic()
        for body in bodies:
            client.put("/items", content=body).raise_for_status()
        rate = options.updates / (time.monotonic() - started)

common.print_row(
    {
        "Feedback to served, s": ", ".join(f"{each:.1f}" for each in seconds),
        "Item updates a second, in batches of 1,000": f"{rate:,.0f}",
    }
)
