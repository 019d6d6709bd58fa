"""Counters and histories see only what came strictly before."""

from dataclasses import replace

import numpy as np
import pytest

from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.table import Table
from coldrank.features.values import MISSING
from coldrank.spec import Spec
from coldrank_training.data.log import StoredLog
from coldrank_training.data.timeline import Timeline

SPEC = Spec.model_validate(
    {
        "data": {"train": "-", "label": "y", "user_id": "u", "item_id": "i", "time": "t"},
        "features": {
            "user": {"items": {"history": "i", "length": 3}, "kinds": {"history": "tags", "length": 4}},
            "item": {"tags": "list", "item_rate": {"counter": ["i"]}},
            "cross": {"pair_rate": {"counter": ["u", "tags"]}},
        },
    }
)
DERIVED = ("items", "kinds", "item_rate", "pair_rate")
USERS = Table(KeyIndex(np.arange(7)), {})


def with_past(log):
    """The rows with their past, in the log's order, and the timeline."""
    numbered = replace(log, columns=log.columns | {"row": np.arange(len(log))[:, None]})
    timeline = Timeline.of(SPEC, StoredLog.of([numbered]), USERS)
    rows = timeline.log.read()
    return rows.take(np.argsort(rows.columns["row"][:, 0])).columns, timeline


@pytest.fixture(params=[1000, 7], ids=["in one part", "in parts shorter than a tie"])
def log(request, monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", request.param)
    random = np.random.default_rng(1)
    users, items = random.integers(6, size=(200, 1)), random.integers(12, size=(200, 1))
    users[:10] = MISSING
    tags = np.concatenate([np.where(items < 11, items % 3, MISSING), np.where(items < 5, 3 + items % 2, MISSING)], 1)
    labels = random.integers(2, size=200).astype(np.float32)
    return Events.of({"u": users, "i": items, "tags": tags}, labels, time=np.minimum(random.integers(45, size=200), 39))


def by_hand(log, user, item, tags, time):
    def real(values):
        return [value for value in values if value != MISSING]

    rows = sorted((at for at in range(len(log)) if log.times[at] < time), key=lambda at: (log.times[at], at))
    own = [at for at in rows if log.columns["u"][at, 0] == user != MISSING]
    clicked = [at for at in reversed(own) if log.labels[at]]
    same_item = [log.labels[at] for at in rows if log.columns["i"][at, 0] == item]
    same_tag = [log.labels[at] for tag in real(tags) for at in own if tag in log.columns["tags"][at]]
    return {
        "items": ([log.columns["i"][at, 0] for at in clicked] + [MISSING] * 3)[:3],
        "kinds": ([tag for at in clicked for tag in real(log.columns["tags"][at])] + [MISSING] * 4)[:4],
        "item_rate": [sum(same_item), len(same_item)],
        "pair_rate": [sum(same_tag), len(same_tag)],
    }


def test_each_row_equals_a_replay_by_hand(log):
    columns = with_past(log)[0]
    for at in range(len(log)):
        expected = by_hand(log, columns["u"][at, 0], columns["i"][at, 0], columns["tags"][at], log.times[at])
        assert {name: columns[name][at].tolist() for name in DERIVED} == expected


def test_the_latest_values_cover_the_whole_log(log):
    timeline = with_past(log)[1]
    users, counts = timeline.users, timeline.counts
    for key in range(7):
        expected = by_hand(log, key, key, [], 99)
        assert users.columns["items"][key].tolist() == expected["items"]
        assert counts["item_rate"].read(np.array([key]))[0].tolist() == expected["item_rate"]


@pytest.mark.parametrize("time", [0, 13, 30])
def test_no_label_of_the_same_or_a_later_time_reaches_a_row(log, time):
    flipped = log.with_facts(label=(log.labels > 0) ^ (log.times >= time))
    before, after = (with_past(each)[0] for each in (log, flipped))
    for name in DERIVED:
        np.testing.assert_array_equal(before[name][log.times <= time], after[name][log.times <= time])
        assert not np.array_equal(before[name], after[name])
