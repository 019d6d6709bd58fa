"""The examples of simulated logs whose times are coarse, stray or out of order, or whose users are not all known."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coldrank.errors import DataError
from coldrank.features.stamps import SECOND
from coldrank.spec import Spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import StoredLog
from coldrank_training.examples import positives
from coldrank_training.examples.examples import Examples

START, DAY, ROWS = 1_772_409_600, 86_400, 400
TIMES = START + np.arange(ROWS) * 60 * DAY // ROWS
CENTURY = ["5000w"]  # so that a counter's first value is log(1 + the views)


@pytest.fixture(autouse=True)
def few_windows(monkeypatch):
    monkeypatch.setattr(positives, "_WINDOWS", 20)


def orders(**changes):
    random = np.random.default_rng(0)
    return pa.table({"user": random.integers(20, size=ROWS), "item": np.arange(ROWS) % 150, "at": TIMES} | changes)


def examples_of(folder, log, valid=None, horizon=None, **roles):
    data = {"train": "log.parquet", "user_id": "user", "item_id": "item", "time": "at"} | roles
    pq.write_table(log, folder / "log.parquet")
    if valid:
        pq.write_table(valid, folder / "valid.parquet")
        data["valid"] = "valid.parquet"
    features = {"user": {"activity": {"counter": ["user"], "half_lives": CENTURY}}}
    spec = Spec.model_validate({"data": data, "features": features, "train": {"horizon": horizon}})
    return Examples.of(spec, load_dataset(spec, folder))


def activity(rows):
    return np.rint(np.expm1(rows["activity"][:, 0])).astype(int)


@pytest.mark.parametrize(
    ("times", "horizon"),
    [
        (TIMES // (20 * DAY) * DAY, None),
        (TIMES // (14 * DAY) * 14 * DAY, None),
        (TIMES // DAY * DAY, "1h"),
        (TIMES, "365d"),
    ],
    ids=["a few days", "fortnights", "a horizon within a day", "a horizon past the log"],
)
def test_positives_are_learned_however_the_horizon_fits_the_logs_clock(tmp_path, times, horizon):
    examples = examples_of(tmp_path, log := orders(at=times), horizon=horizon)
    for rows in (examples.train.read(), examples.after_held_out()[0].read()):
        assert rows.labels.sum() > 10
        earlier = (log["user"].to_numpy() == rows.columns["user"]) & (times * SECOND < rows["time"][:, None])
        assert (activity(rows.columns) <= earlier.sum(axis=1)).all()


def test_an_ancient_time_changes_neither_the_horizon_nor_the_moments(tmp_path):
    usual, stray = (examples_of(tmp_path, orders(at=np.r_[first, TIMES[1:]])) for first in (START, 10**9))
    assert stray.horizon == usual.horizon
    assert np.quantile(stray.train.read()["time"], [0, 0.5, 1]) == pytest.approx(
        np.quantile(usual.train.read()["time"], [0, 0.5, 1]), abs=4 * DAY * SECOND
    )


def test_a_time_far_past_the_others_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"'at': the log ends at 2026-04-30.* from 2100-01-01"):
        examples_of(tmp_path, orders(at=np.r_[TIMES[:-1], 4_102_444_800]))


def test_positives_that_were_held_out_at_random_are_refitted_without_seeing_themselves(tmp_path):
    log, held = orders(), np.arange(ROWS) % 5 == 0
    rows, store = examples_of(tmp_path, log.filter(~held), log.filter(held)).after_held_out()
    rows, users = rows.read(), log["user"].to_numpy()
    assert set(rows.columns["user"][:, 0]) == set(users[held])
    assert activity(rows.columns).tolist() == np.bincount(users[~held])[rows.columns["user"][:, 0]].tolist()
    assert activity(store.timed("user", {"user": np.arange(20)[:, None]})).tolist() == np.bincount(users).tolist()


def test_an_anonymous_order_is_never_taken_for_a_known_users(tmp_path):
    """Known users take even items, and anonymous ones odd items."""
    log = orders(user=pa.array(np.arange(ROWS) // 2 % 20, mask=np.arange(ROWS) % 2 == 1))
    rows = examples_of(tmp_path, log).train.read()
    taken = rows.take(rows["label"])
    assert (taken.columns["item"] % 2 == 0).tolist() == (taken.columns["user"] >= 0).tolist()


def test_a_request_sees_one_state_though_its_rows_lie_far_apart_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", 160)
    pages = np.arange(ROWS) // 40
    log = orders(user=np.zeros(ROWS, int), page=pages, click=np.arange(ROWS) % 2)
    shuffled = log.take(np.random.default_rng(0).permutation(ROWS))
    rows = examples_of(tmp_path, shuffled, label="click", request_id="page").train.read()
    assert len(set(zip(rows.requests, rows.columns["activity"][:, 0].round(2), strict=True))) == 8
