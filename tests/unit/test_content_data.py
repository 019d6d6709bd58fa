"""Vectors in a dataset: they stay off the log's rows, and a wrong one stops the reading."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from coldrank.errors import DataError
from coldrank.spec import Spec
from coldrank_training.data import reading
from coldrank_training.data.dataset import load_dataset

ROWS = 200
PICTURES = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
LOG = {"user": np.arange(ROWS) % 7, "item": np.arange(ROWS) % 20, "time": 1e9 + np.arange(ROWS), "y": [0, 1, 1, 0] * 50}
FEATURES = {"item": {"picture": "vector"}}


def dataset_of(folder, log=None, items=None, features=FEATURES, **more):
    data = {"train": "log.parquet", "label": "y", "user_id": "user", "item_id": "item", "time": "time"} | more
    pq.write_table(pa.table(LOG | (log or {})), folder / "log.parquet")
    if items is not None:
        pq.write_table(pa.table({"item": range(len(items)), "picture": items}), folder / "items.parquet")
        data["items"] = "items.parquet"
    return load_dataset(Spec.model_validate({"data": data, "features": features}), folder)


@pytest.mark.parametrize("places", [{"items"}, {"log"}, {"items", "log"}])
def test_only_the_table_holds_the_vectors(tmp_path, places):
    log = {"picture": PICTURES[LOG["item"]].tolist()} if "log" in places else None
    dataset = dataset_of(tmp_path, log, PICTURES.tolist() if "items" in places else None)
    np.testing.assert_array_equal(dataset.items.read("picture", dataset.items.index.find(np.arange(20))), PICTURES)
    assert dataset.every_row.widths("picture") == {dataset.valid.columns["picture"].shape[1]} == {1}


def test_a_log_whose_rows_have_vectors_of_their_own_is_read_in_smaller_parts(tmp_path):
    queries = np.random.default_rng(0).normal(size=(ROWS, 4096))
    dataset = dataset_of(tmp_path, {"query": list(queries)}, features={"context": {"query": "vector"}})
    np.testing.assert_array_equal(dataset.every_row.read().columns["query"], np.float32(queries))
    assert dataset.train.part_rows == 8192


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [([0.5] * 4, "expected a vector of 5 numbers, got 4"), ([0.5, np.nan, 1, 1, 1], "its number at index 1 is null")],
)
def test_a_wrong_vector_is_named_by_its_file_and_row(tmp_path, monkeypatch, wrong, problem):
    monkeypatch.setattr(reading, "_BATCH_SIZE", 50)  # so the last ten rows are a batch that agrees with itself
    with pytest.raises(DataError, match=rf"items.parquet, column 'picture', data row 11: {problem}"):
        dataset_of(tmp_path, items=PICTURES[:10].tolist() + [wrong] * 10)


def test_files_must_agree_on_the_length(tmp_path):
    csv.write_csv(pa.table(LOG | {"picture": ["[0.5, 1, 2]"] * ROWS}), tmp_path / "valid.csv")
    with pytest.raises(DataError, match="'picture': has vectors of 3 numbers in one file and of 5 in another"):
        dataset_of(tmp_path, items=PICTURES.tolist(), valid="valid.csv")
    with pytest.raises(DataError, match="'picture': no row has a vector"):
        dataset_of(tmp_path, items=[None] * 20)


def test_a_similarity_needs_vectors_of_one_length(tmp_path):
    features = FEATURES | {"context": {"query": "vector"}, "cross": {"fit": {"similarity": ["query", "picture"]}}}
    with pytest.raises(DataError, match=r"features\.cross\.fit: .* 'query' has 2 numbers and 'picture' has 5"):
        dataset_of(tmp_path, {"query": [[0.5, 1]] * ROWS}, PICTURES.tolist(), features)
