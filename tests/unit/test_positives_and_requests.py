"""Logs without a label, and logs with request ids."""

import numpy as np
import pytest
from test_init import kinds, run, write

from coldrank.errors import ColdrankError, DataError
from coldrank.features.table import Table
from coldrank.spec import Spec
from coldrank_training.data import dataset as datasets
from coldrank_training.data.dataset import load_dataset, load_log
from coldrank_training.data.log import StoredLog

IDS = ("--user-id", "user", "--item-id", "item")
START, REQUESTS, SHOWN = 1_700_000_000, 600, 7


def shown_together():
    random, request = np.random.default_rng(0), np.arange(REQUESTS).repeat(SHOWN)
    return {
        "request": request + 1000,
        "user": random.integers(100, size=REQUESTS)[request],
        "item": random.integers(80, size=len(request)),
        "time": START + 601 * request,
        "click": (random.random(len(request)) < 0.2).astype(int),
    }


def spec_of(**changes):
    data = {"train": "log.csv", "label": "click", "user_id": "user", "item_id": "item", "request_id": "request"}
    return Spec.model_validate({"data": data | changes, "features": {"item": {"item": "category"}}})


def test_without_a_label_every_row_is_a_positive_and_outcomes_are_set_aside(tmp_path):
    random, rows = np.random.default_rng(0), 3000
    user, time = random.integers(100, size=rows), START + 200 * np.arange(rows)
    log = {"user": user, "item": random.integers(80, size=rows), "time": time, "hour": time // 3600 % 24}
    log["device"] = np.where(random.random(rows) < 0.05, "tv", np.array(["ios", "android"])[user % 2])
    outcomes = {
        "bought": (random.random(rows) < 0.1).astype(int),
        "quantity": random.choice([1, 2, 6, 12, 24], rows),
        "action": random.choice(["view", "view", "cart", "buy"], rows),
        "paid": random.exponential(9, rows).round(2),
    }
    spec, said = run(write(tmp_path / "log.csv", log | outcomes), tmp_path / "spec.yaml", *IDS, "--time", "time")
    assert spec.data.label is None
    assert (set(spec.data.ignore), set(spec.columns("context"))) == (set(outcomes), {"hour", "device"})
    assert "Did you forget --label? These columns look like labels: bought." in said
    dataset = load_dataset(spec, tmp_path)
    assert (dataset.train.clicks, dataset.valid.labels.sum(), dataset.test.labels.sum()) == (2400, 300, 300)
    assert load_log(spec, tmp_path / "log.csv", dataset.users, dataset.items).labels.sum() == rows


def test_a_log_of_positives_needs_an_item_id_and_finds_its_header_by_it(tmp_path):
    (tmp_path / "log.csv").write_text("Orders\n\nuser;item\n" + "".join(f"{at % 9};{at % 7}\n" for at in range(100)))
    with pytest.raises(ColdrankError, match="give --label, or --item-id"):
        run(tmp_path / "log.csv", tmp_path / "spec.yaml", "--user-id", "user")
    spec, said = run(tmp_path / "log.csv", tmp_path / "spec.yaml", *IDS)
    assert len(load_dataset(spec, tmp_path).every_row) == 100
    assert "forget" not in said


def test_a_request_is_one_users_rows_with_one_id(tmp_path):
    rows = [("a", 1), ("a", 1), ("a", 2), ("", 1), ("", 1), ("7", ""), ("7.0", ""), ("b", 1)]
    lines = (f"{request},{user},{at},{at % 2}\n" for at, (request, user) in enumerate(rows))
    (tmp_path / "log.csv").write_text("request,user,item,click\n" + "".join(lines))
    log = load_log(spec_of(), tmp_path / "log.csv", Table.empty(), Table.empty())
    assert [log.requests.tolist().index(key) for key in log.requests] == [0, 0, 2, 3, 4, 5, 5, 7]
    assert "request" not in log.columns


def test_rows_without_a_request_id_differ_between_files(tmp_path):
    for name in ("log-1.csv", "log-2.csv", "valid.csv"):
        (tmp_path / name).write_text("request,user,item,click\n,1,1,0\n,1,2,1\n")
    dataset = load_dataset(spec_of(train="log-*.csv", valid="valid.csv"), tmp_path)
    assert len(set(dataset.every_row.read().requests)) == 6


@pytest.mark.parametrize("time", ["time", None], ids=["by time", "at random"])
def test_no_request_is_split(time, tmp_path, monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", 1000)
    random, log = np.random.default_rng(1), shown_together()
    log["time"] += random.integers(20_000, size=len(log["time"]))
    order = random.permutation(len(log["time"]))
    write(tmp_path / "log.csv", {name: values[order] for name, values in log.items()})
    dataset = load_dataset(spec_of(time=time), tmp_path)
    splits = [dataset.train.read(), dataset.valid, dataset.test]
    assert all(set(np.unique(split.requests, return_counts=True)[1]) == {SHOWN} for split in splits)
    assert [len(split) / len(order) for split in splits] == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
    if time:
        assert dataset.train.read().times.mean() < dataset.valid.times.min() < dataset.test.times.min()


def test_an_id_that_spans_the_log_is_refused(tmp_path):
    log = shown_together()
    write(tmp_path / "log.csv", log | {"request": log["user"] % 5})
    with pytest.raises(DataError, match=r"Check that data\.request_id"):
        load_dataset(spec_of(time="time", user_id=None), tmp_path)


def test_a_sample_of_held_out_rows_has_whole_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "HELD_ROWS", 1000)
    write(tmp_path / "log.csv", shown_together())
    dataset = load_dataset(spec_of(valid="log.csv"), tmp_path)
    assert set(np.unique(dataset.valid.requests, return_counts=True)[1]) == {SHOWN}
    assert len(dataset.valid) == pytest.approx(1000, rel=0.1)
    assert f"a random {len(dataset.valid):,} of the 4,200" in dataset.notes[0]


def test_request_ids_tell_context_from_the_user_and_from_outcomes(tmp_path):
    random, log = np.random.default_rng(1), shown_together()
    user, request = log["user"], log["request"] - 1000
    log |= {
        "country": np.array(["dk", "se", "no"])[user % 3],
        "device": np.array(["phone", "desktop"])[np.where(user < 3, request, user) % 2],
        "on_wifi": random.integers(2, size=REQUESTS)[request],
        "battery": random.random(REQUESTS).round(3)[request],
        "page": random.choice(["front", "sport"], REQUESTS)[request],
        "liked": (random.random(len(user)) < 0.05).astype(int),
        "slot": np.tile(list("abcdefg"), REQUESTS),
    }
    roles = (*IDS, "--label", "click", "--request-id", "request", "--time", "time")
    spec, _ = run(write(tmp_path / "log.csv", log), tmp_path / "spec.yaml", *roles)
    assert (spec.data.request_id, spec.data.ignore) == ("request", ("liked", "slot"))
    assert list(kinds(spec, "user")) == ["user", "country"]
    assert list(kinds(spec, "context")) == ["device", "on_wifi", "battery", "page"]


@pytest.mark.slow
def test_the_real_logs(real_data, tmp_path):
    roles = ("--user-id", "user_id", "--item-id", "item_id", "--time", "time")
    options = ("--label", "label", "--request-id", "request_id")
    news, _ = run(real_data / "news/train.parquet", tmp_path / "news.yaml", *roles, *options)
    assert list(news.columns("context")) == ["device"]
    tmall, _ = run(real_data / "tmall/train.parquet", tmp_path / "tmall.yaml", *roles)
    assert tmall.data.ignore == ("buy", "favourite", "cart")
