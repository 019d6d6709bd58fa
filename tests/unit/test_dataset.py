"""Joins, splits and the tables of every id, on logs small enough to work out by hand."""

import os
from pathlib import Path

import numpy as np
import pytest

from coldrank.errors import DataError
from coldrank.events.batch import Events
from coldrank.features.values import MISSING, key_of
from coldrank.spec import Spec, load_spec
from coldrank_training.data.dataset import load_dataset, load_log
from coldrank_training.data.log import StoredLog

LOG = "user,item,time,price,mood,label\n1,7.0,30,,calm,1\n,8,10,5,,0\n1,9,20,6,glad,0\n1,9,40,,,1\n"
LATER = "user,item,time,price,mood,label\n2,9,50,4,sad,1\n3,7,60,,,0\n"
ITEMS = 'item,price,tags\n"7",1.5,a|b\n8,2.5,\n99,3.5,c\n'


def load(folder, files, features=None, train=None, **data):
    for name, text in files.items():
        (folder / name).write_text(text)
    document = {
        "data": {"label": "label", **{name: name for name in files}, **data},
        "features": features or {"context": {"row": "number"}},
        "train": train or {},
    }
    spec = Spec.model_validate(document)
    return spec, load_dataset(spec, folder)


def load_joined(folder, **files):
    features = {"user": {"mood": "category"}, "item": {"price": "number", "tags": "list"}}
    files = {"train": LOG, "valid": LATER, "items": ITEMS} | files
    return load(folder, files, features, user_id="user", item_id="item", time="time")


def test_the_log_wins_and_its_gaps_fall_back_to_the_side_table(tmp_path):
    _, dataset = load_joined(tmp_path)
    columns = dataset.train.read().columns
    np.testing.assert_equal(columns["price"][:, 0], [1.5, 5, 6, np.nan])
    assert columns["tags"][:2].tolist() == [[key_of("a"), key_of("b")], [MISSING, MISSING]]
    assert columns["user"][:, 0].tolist() == [1, MISSING, 1, 1]
    assert dataset.test is None


def test_the_tables_hold_every_id_and_its_latest_value(tmp_path):
    _, dataset = load_joined(tmp_path)
    assert dataset.items.index.keys.tolist() == dataset.sample.item_ids == [7, 8, 99, 9]
    assert dataset.items.columns["price"][:, 0].tolist() == [1.5, 2.5, 3.5, 4]
    assert dataset.sample.users == [{"user": 1, "mood": "calm"}, {"user": 2, "mood": "sad"}, {"user": 3}]
    assert dataset.sample.items[:2] == [{"item": 7, "price": 1.5, "tags": ["a", "b"]}, {"item": 8, "price": 2.5}]


def test_one_more_log_takes_what_it_lacks_from_the_tables(tmp_path):
    spec, dataset = load_joined(tmp_path)
    (tmp_path / "more.csv").write_text("user,item,time,label\n2,99,1,0\n5,9,2,1\n")
    log = load_log(spec, tmp_path / "more.csv", dataset.users, dataset.items)
    assert log.columns["price"][:, 0].tolist() == [3.5, 4]
    assert log.columns["mood"][:, 0].tolist() == [key_of("sad"), MISSING]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("item,tags\n7,a\n7.0,b\n", "items, column 'item': the id 7 is on 2 rows"),
        ("item,tags\n7,a\n,b\n", "items, column 'item', data row 2: the id is empty"),
        ("item,tags\nv7,a\n", "matches only 0 of the log's 4 rows. Its ids look like 'v7' and the log's like 7"),
        ("item,colour\n7,red\n", "no column 'tags'"),
        ("item,tags\n", "items: has no rows"),
    ],
)
def test_a_bad_side_table_is_refused(items, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load_joined(tmp_path, items=items)


def numbered(times, label=lambda row: row % 2):
    return "row,time,label\n" + "".join(f"{row},{time},{label(row)}\n" for row, time in enumerate(times))


def rows_of(dataset):
    return [log.columns["row"][:, 0].tolist() for log in (dataset.train.read(), dataset.valid, dataset.test)]


def test_a_split_by_time_keeps_ties_on_one_side(tmp_path):
    _, dataset = load(tmp_path, {"train": numbered((99 - row) // 3 for row in range(100))}, time="time")
    assert rows_of(dataset) == [list(range(19, 100)), list(range(10, 19)), list(range(10))]


def test_a_random_split_is_complete_and_ignores_the_training_seed(tmp_path):
    files = {"train": numbered(range(100))}
    parts, again = (rows_of(load(tmp_path, files, train={"seed": seed})[1]) for seed in (0, 1))
    assert parts == again
    assert list(map(len, parts)) == [80, 10, 10]
    assert sorted(row for part in parts for row in part) == list(range(100))
    assert parts[0] != list(range(80))


def test_with_only_a_test_log_validation_rows_come_from_the_training_log(tmp_path):
    _, dataset = load(tmp_path, {"train": numbered(range(100)), "test": numbered(range(4))}, time="time")
    assert rows_of(dataset) == [list(range(90)), list(range(90, 100)), list(range(4))]
    assert (len(dataset.users), len(dataset.items), dataset.sample.item_ids) == (0, 0, [])


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (numbered([1] * 10 + [2] * 10), r"too few distinct times \(2\)"),
        (numbered(range(100), lambda row: int(row % 2 and row < 90)), "the test split .* all 10 labels are 0"),
    ],
    ids=["empty", "one class"],
)
def test_an_unusable_split_is_refused(log, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load(tmp_path, {"train": log}, time="time")


def test_only_the_training_log_needs_the_teacher_column(tmp_path):
    files, train = {"train": "row,p,label\n0,0.25,0\n1,1,1\n", "valid": numbered(range(2))}, {"teacher_column": "p"}
    _, dataset = load(tmp_path, files, train=train)
    assert dataset.train.read().teacher.tolist() == [0.25, 1]
    assert np.isnan(dataset.valid.teacher).all()
    with pytest.raises(DataError, match=r"column 'p', data row 1: expected a number, got 'high'"):
        load(tmp_path, files | {"train": "row,p,label\n0,high,0\n1,1,1\n"}, train=train)
    with pytest.raises(DataError, match="no column 'p'"):
        load(tmp_path, files | {"train": files["valid"]}, train=train)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"gone-\*\.csv: no such file"):
        load(tmp_path, {"train": numbered(range(2))}, valid="gone-*.csv")


@pytest.mark.skipif("COLDRANK_DATA" not in os.environ, reason="COLDRANK_DATA does not name the folder of real data")
@pytest.mark.parametrize(
    ("example", "folder", "rows"),
    [
        ("kuairand", "kuairand", 222_444),
        ("movielens", "movielens", 360_434),
        ("kuairand-pure", "native/kuairand", 228_329),
        ("criteo", "native/criteo", 23_867),
        ("avazu", "native/avazu", 10_000),
    ],
)
def test_an_example_loads_every_row(example, folder, rows):
    spec = load_spec(Path(__file__).parents[2] / "examples" / f"{example}.yaml")
    dataset = load_dataset(spec, Path(os.environ["COLDRANK_DATA"]) / folder)
    assert len(dataset.train) + len(dataset.valid) + len(dataset.test) == rows


def test_a_stored_log_comes_in_stable_order_of_time_and_in_bounded_batches(monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", 200)
    times = np.random.default_rng(0).choice([*range(300), *[150] * 300], 5000)
    log = StoredLog.of([Events.of({"row": np.arange(5000)[:, None]}, times % 2, time=times)])
    batches = list(log.in_time_order())
    assert Events.stack(batches).columns["row"][:, 0].tolist() == np.argsort(times, kind="stable").tolist()
    assert max(map(len, batches)) <= 400


def test_every_row_has_a_test_split_but_no_test_file(tmp_path):
    assert len(load(tmp_path, {"train": numbered(range(100))}, time="time")[1].every_row) == 100
    files = {"train": numbered(range(100)), "valid": numbered(range(10)), "test": numbered(range(4))}
    assert len(load(tmp_path, files, time="time")[1].every_row) == 110


def test_items_first_seen_in_test_rows_are_not_among_the_trained_ones(tmp_path):
    _, dataset = load_joined(tmp_path, test="user,item,time,price,mood,label\n2,9,70,77,,1\n3,5,80,1,,0\n")
    assert dataset.items.index.keys.tolist() == [7, 8, 99, 5, 9]
    assert dataset.trained_items.index.keys.tolist() == [7, 8, 99, 9]
    assert dataset.trained_items.columns["price"][:, 0].tolist() == [1.5, 2.5, 3.5, 4]


def test_the_latest_value_is_found_across_the_parts_of_a_shuffled_log(tmp_path, monkeypatch):
    monkeypatch.setattr(StoredLog, "part_rows", 16)
    rows = [(*row, at) for at, row in enumerate(np.random.default_rng(0).integers([9, 12, 2], size=(300, 3)).tolist())]
    text = "item,time,label,price\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    files, features = (
        {"train": text, "valid": "item,time,label,price\n0,99,0,\n0,99,1,\n"},
        {"item": {"price": "number"}},
    )
    items = load(tmp_path, files, features, item_id="item", time="time")[1].items
    expected = {item: price for item, _, _, price in sorted(rows, key=lambda row: row[1])}
    assert dict(zip(items.index.keys.tolist(), items.columns["price"][:, 0].tolist(), strict=True)) == expected


def test_the_sample_has_one_context_per_user_and_every_anonymous_one(tmp_path):
    rows = ["1,mine"] * 50 + ["2,news", "3,news", ",maps", ",maps"]
    text = "user,search,label\n" + "".join(f"{row},{at % 2}\n" for at, row in enumerate(rows))
    _, dataset = load(tmp_path, {"train": text, "valid": text}, {"context": {"search": "category"}}, user_id="user")
    assert [row["search"] for row in dataset.sample.contexts] == ["mine", "news", "news", "maps", "maps"]
