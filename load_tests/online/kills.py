"""SIGKILL the server or the learner at random moments under writes. Fails if anything is lost or counted twice."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import common
import httpx
import numpy as np

from coldrank.bench.tables import markdown
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry
from coldrank.live.features import LiveFeatures
from coldrank.live.opening import open_store
from coldrank_training.online.state import LearnerState

parser = common.parser(__doc__)
parser.add_argument("--kills", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--within", type=float, default=4, help="Most seconds from a restart to the next kill")
options = parser.parse_args()
run, bundle = common.built(options.folder)
random, contents = np.random.default_rng(options.seed).spawn(2)
items, events, doubtful = [], [], []  # the first two were acknowledged


def write(client: httpx.Client, stop: threading.Event) -> None:
    """Until told to stop, or until the server dies. Feedback without an answer is sent again, as a client should."""
    try:
        while not stop.wait(0.02):
            doubtful[:] = doubtful or common.traffic(contents, 20)
            client.post("/feedback", json={"events": doubtful}).raise_for_status()
            events.extend(doubtful)
            doubtful.clear()
            ids = [f"new {len(items) + at}" for at in range(5)]
            client.put("/items", json={"items": common.item_rows(contents, ids)}).raise_for_status()
            items.extend(ids)
    except httpx.TransportError:
        pass


def totals(features: LiveFeatures, store) -> np.ndarray:
    """Clicks and views over all users, once the rest of the store has been counted."""
    return features.caught_up(store).snapshot.merged_counts()["user_rate"].totals.sum(axis=0)


with common.scratch() as (models, state), ExitStack() as serving, ExitStack() as learning:
    registry = ModelRegistry.create(models)
    registry.publish(bundle)
    flags = ("--label-window", "0", "--every", "0", "--min-events", "100")
    victims = random.permutation(np.resize(["server", "learner"], options.kills)).tolist()
    server, client = serving.enter_context(common.live_server(models, state))
    learning.enter_context(common.learner(run, state, models, *flags))
    for victim in victims:
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(write, client, stop := threading.Event())
            time.sleep(random.uniform(0.1, 1) * options.within)
            try:
                server.process.kill() if victim == "server" else learning.close()
            finally:
                stop.set()
            writer.result()
        if victim == "server":
            serving.close()
            server, client = serving.enter_context(common.live_server(models, state))
        else:
            learning.enter_context(common.learner(run, state, models, *flags))

    store = open_store(state)
    lost_events = len(events) - len(store.seen_events([each["event_id"] for each in events]))
    probes = ({"items": items[at : at + 10_000], "timeout_ms": 1e5} for at in range(0, len(items), 10_000))
    lost_items = sum(client.post("/score", json=probe).json()["unknown_items"] for probe in probes)
    last = doubtful + common.traffic(contents, 100)
    client.post("/feedback", json={"events": last}).raise_for_status()
    events += last
    deadline = time.monotonic() + 300
    while store.backlog().since is not None and time.monotonic() < deadline:
        time.sleep(0.2)
    learning.close()
    expected = Bundle(bundle).snapshot.counts["user_rate"].totals.sum(axis=0)
    expected += (sum(each["click"] for each in events), len(events))
    number, served = registry.current()
    holders = served.snapshot, LearnerState.latest(models / ".learner", "*").snapshot
    errors = [np.abs(totals(LiveFeatures.of(snapshot, {}, store), store) - expected).sum() for snapshot in holders]

header = ("Kills", "Items acknowledged", "lost", "Events acknowledged", "lost", "Miscounted, served", "learner")
cells = (options.kills, f"{len(items):,}", lost_items, f"{len(events):,}", lost_events, *errors)
print(markdown([*header, "Versions"], [[*cells, number]]))
raise SystemExit(int(bool(lost_items or lost_events or any(errors))))
