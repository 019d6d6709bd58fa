"""`Ranker` takes numpy arrays and data frames where a request has lists, and scores them alike."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from coldrank import Ranker
from coldrank.errors import RequestError
from shop_support import write_shop

IDS, USER = [523, 683, 14, 99_999], {"user_id": 7}


@pytest.fixture(scope="module")
def ranker(bundle_path):
    with Ranker(bundle_path) as ranker:
        yield ranker


def same(ranker, given, plain):
    first, second = (ranker.score(**{"user": USER} | each) for each in (given, plain))
    assert (first.scores.tolist(), first.unknown_items) == (second.scores.tolist(), second.unknown_items)
    assert list(map(str, first.items)) == list(map(str, second.items))
    return first


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint64", ">i8", "U5", "O"])
@pytest.mark.parametrize("more", [{}, {"top_k": 2}, {"exclude": [14]}])
def test_an_array_of_ids_comes_back_as_an_array(ranker, dtype, more):
    ids = np.repeat(IDS, 2).astype(dtype)[::2]
    assert same(ranker, {"items": ids} | more, {"items": IDS} | more).items.dtype == ids.dtype


def test_integer_ids_never_become_python_objects(ranker):
    ids = np.arange(50_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("coldrank.request.listed", None)
        patch.setattr("coldrank.kinds.columns.convert_each", None)
        assert len(ranker.score(items=ids, top_k=3).items) == 3
        assert len(ranker.score(items={"item_id": ids[:9], "price": np.ones(9, np.float32)}).items) == 9


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, lambda each: dict(pd.DataFrame(each).items())])
def test_columns_with_gaps(ranker, make):
    columns = {"item_id": IDS, "price": [3.5, None, 900.0, 1.0], "genres": [["g1"], None, [], ["g2", "g3"]]}
    columns["brand"] = [None, "b1", "b2", None]
    for more in ({}, {"where": {"price": {"max": 500}}}):
        same(ranker, {"items": make(columns)} | more, {"items": columns} | more)


def test_nan_and_masked_values_are_null(ranker):
    plain = {"items": {"item_id": IDS, "price": [3.5, None, 900, 1]}}
    prices = np.array([3.5, np.nan, 900, 1], np.float32)
    for each in (prices, np.ma.masked_equal([3.5, -1, 900, 1], -1)):
        same(ranker, {"items": {"item_id": np.array(IDS), "price": each}}, plain)
    same(ranker, {"items": pd.DataFrame(plain["items"], index=[9, 3, 4, 1])}, plain)


def test_the_other_arguments(ranker):
    plain = {"items": IDS, "top_k": 2, "bids": [1.0, 0.0, 5.0, 2.0], "exclude": [523]}
    given = {name: np.array(value)[()] for name, value in plain.items()} | {"items": pl.Series(IDS)}
    same(ranker, given | {"user": {"user_id": np.int64(7)}}, plain)


@pytest.mark.parametrize("make", [np.array, pd.Series, pl.Series])
def test_arrays_within_the_user_and_the_filter(ranker, make):
    plain = {"items": IDS, "user": USER | {"clicked": [523, 14]}, "where": {"item_id": [683, 14]}}
    given = plain | {"user": USER | {"clicked": make([523, 14])}, "where": {"item_id": make([683, 14])}}
    assert same(ranker, given, plain).items == [683, 14]


def test_the_null_of_pandas(ranker):
    plain = {"items": {"item_id": IDS[:2], "brand": [None, "b1"]}, "user": USER | {"region": None, "age": None}}
    items = plain["items"] | {"brand": pd.array([None, "b1"], "string")}
    same(ranker, {"items": items, "user": USER | {"region": pd.NA, "age": np.nan}}, plain)


def test_text_ids_and_a_column_that_is_no_feature(built):
    columns = {"item_id": ["5A", "3", "10A"], "rating": [0.5, None, 4.0]}
    with Ranker(built("shop", write_shop) / "bundle") as ranker:
        same(ranker, {"items": np.array(columns["item_id"])}, {"items": columns["item_id"]})
        items = {"item_id": np.array(columns["item_id"]), "in_stock": np.array([True, False, True])}
        assert ranker.score(items=items, where={"in_stock": True}).items.tolist() == ["5A", "10A"]


@pytest.mark.parametrize(
    ("items", "field"),
    [
        (np.zeros((2, 2), int), "items[0]"),
        (np.array(7), "items"),
        (np.array([True]), "items[0]"),
        (np.array([1, np.nan]), "items[1]"),
        (np.arange(100_001), "items"),
        ({"item_id": np.arange(2), "price": np.ones(3)}, "items.price"),
        ({"item_id": np.arange(2), "price": np.array(["1", "dear"])}, "items.price[1]"),
        (pd.DataFrame({"item_id": [1, "a"]}), "items"),
    ],
)
def test_a_bad_array_is_named(ranker, items, field):
    with pytest.raises(RequestError) as raised:
        ranker.score(items=items)
    assert raised.value.field == field
