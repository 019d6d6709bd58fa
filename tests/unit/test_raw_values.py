"""A value that is sent as it stands in the log is the value that training read."""

import duckdb
import numpy as np
import pytest

from coldrank.features.bags import BagEncoder
from coldrank.features.index import KeyIndex
from coldrank.features.state import Inputs, Statistics
from coldrank.features.table import Table
from coldrank.request import Reader
from coldrank.spec import Csv, Spec
from coldrank_training.data.dataset import load_log


@pytest.mark.parametrize("file", ["log.csv", "log.parquet", "log.jsonl"])
@pytest.mark.parametrize(
    ("kind", "sql", "sent"),
    [
        ("category", "['3', 'None']", [3, "None"]),
        ("category", "['DE', 'NA']", ["DE", "NA"]),
        ("category", "['a', '?']", ["a", "?"]),
        ("category", "[3, -1]", [3, -1]),
        ("category", "[1.25, 1.5]::DECIMAL(4, 2)[]", [1.25, 1.5]),
        ("category", "[0.1, 0.4]::FLOAT[]", [0.10000000149011612, 0.4000000059604645]),
        ("number", "[2.5, -1]::DOUBLE[]", [2.5, -1]),
        ("number", "['2', '?']", ["2", "?"]),
        ("list", "[['a', 'b c'], []]", ['["a", "b c"]', "[]"]),
    ],
)
def test_a_request_reads_as_the_log_did(kind, sql, sent, file, tmp_path):
    path = tmp_path / file
    with duckdb.connect() as db:
        db.execute(f"COPY (SELECT unnest({sql}) AS x, unnest([0, 1]) AS y) TO '{path}'")
    data = {"train": file, "label": "y", "csv": {"missing": ["?", "-1"]}}
    spec = Spec.model_validate({"data": data, "features": {"item": {"x": kind}}})
    columns = load_log(spec, path, Table.empty(), Table.empty()).columns
    bags = []
    if kind == "category":
        inputs = Inputs(spec, Statistics(features=("x",), widths={"x": 1}, edges={}, prior=0.5))
        words = BagEncoder(spec.all_features(), inputs, Table.empty().index).words(columns)
        bags = [BagEncoder(spec.all_features(), inputs, KeyIndex(words))]
    np.testing.assert_equal(Reader(spec, ["x"], {}, bags).items({"x": sent}).columns, columns)


def test_a_tab_may_be_written_as_its_escape():
    assert Csv(delimiter=r"\t").delimiter == "\t"
