"""The reference workload with features of time and repeats, and a simulated week of events behind them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import orjson
from workload import Workload

from coldrank.bundle.origin import Origin
from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.counts import Counts
from coldrank.features.encoder import Encoder
from coldrank.features.related import Neighbours
from coldrank.features.table import Table
from coldrank.features.timed import Range
from coldrank.features.values import Array, Columns
from coldrank.spec import Spec

FEATURES = {
    "user": {"activity": {"counter": ["user_id"], "half_lives": ["30m", "3h", "1d"]}},
    "context": {"hour": {"clock": "hour"}, "weekday": {"clock": "weekday"}},
    "item": {"age": {"since": "published"}, "trend": {"counter": ["item_id"], "half_lives": ["30m", "3h", "1d"]}},
    "cross": {
        "repeats": {"counter": ["user_id", "item_id"], "half_lives": ["1d", "7d"]},
        "goes_with": {"related": "item_id"},
    },
}
_END = 1_767_225_600 * 10**6  # of the week, in microseconds
_WEEK = 7 * 86_400 * 10**6
_EVENTS = 1_000_000
_NEIGHBOURS = 50  # of every item


def _drawn(snapshot: FeatureSnapshot, count: int, random: np.random.Generator) -> tuple[Columns, Array]:
    """Even pairs of a user and an item, and which of them are clicks."""
    tables = {"user_id": snapshot.users, "item_id": snapshot.items}
    columns = {name: random.choice(table.index.keys, (count, 1)) for name, table in tables.items()}
    return columns, random.random(count) < snapshot.encoder.statistics.prior


def with_timed_features(workload: Workload) -> Workload:
    plain, random = workload.snapshot, np.random.default_rng(0)
    document = plain.spec.model_dump()
    document["data"]["time"] = "time"
    for section, features in FEATURES.items():
        document["features"][section] |= features
    spec, statistics = Spec.model_validate(document), plain.encoder.statistics
    changes = {"features": tuple(spec.all_features()), "widths": statistics.widths | {"published": 1}}
    encoder = Encoder(spec, statistics.model_copy(update=changes), plain.encoder.vocabularies)

    timed, items = encoder.timed["user"] | encoder.timed["pair"], plain.items
    published = (_END - random.integers(_WEEK, 50 * _WEEK, (len(items), 1))) / 1e6
    others = random.integers(len(items), size=(len(items), _NEIGHBOURS), dtype=np.int32)
    snapshot = replace(
        plain,
        encoder=encoder,
        items=Table(items.index, items.columns | {"published": published}),
        counts={name: Counts.empty(timed[name].row_width) for name in encoder.tallied},
        neighbours={"goes_with": Neighbours(items.index, others, random.random(others.shape, np.float32) / 10)},
        origin=Origin(last_time=_END),
    )
    (columns, clicks), times = (
        _drawn(snapshot, _EVENTS, random),
        np.linspace(_END - _WEEK, _END, _EVENTS, dtype=np.int64),
    )
    snapshot = snapshot.replay_counters(columns, times, clicks, np.ones(_EVENTS, bool))[1].merged()

    some = {name: np.r_[columns[name][-1000:], new] for name, new in _drawn(snapshot, 9000, random)[0].items()}
    values = snapshot.completed(some, times=times[-10_000:] + 3600 * 10**6)
    changes["ranges"] = {name: Range.of(values[name]) for name in timed}
    encoder = Encoder(spec, statistics.model_copy(update=changes), encoder.vocabularies)
    return replace(workload, snapshot=replace(snapshot, encoder=encoder))


def feedback(snapshot: FeatureSnapshot, size: int, per_second: int) -> Iterator[bytes]:
    """Endless bodies of `POST /feedback`, with `size` events each, that go on where the week ended."""
    random = np.random.default_rng(1)
    for first in itertools.count(0, size):
        columns, clicks = _drawn(snapshot, size, random)
        rows = zip(columns["user_id"][:, 0].tolist(), columns["item_id"][:, 0].tolist(), clicks.tolist(), strict=True)
        events = [
            {"event_id": at, "user_id": user, "item_id": item, "click": click, "time": _END + at * 10**6 // per_second}
            for at, (user, item, click) in enumerate(rows, first + 1)
        ]
        yield orjson.dumps({"events": events})
