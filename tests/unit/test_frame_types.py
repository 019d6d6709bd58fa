"""A data frame's column means the same in `coldrank.fit` as in a request to `Ranker`, whatever its type."""

from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from coldrank.arrays import as_items, listed
from coldrank.errors import DataError, RequestError
from coldrank.request import Reader
from coldrank_training.api.frames import as_files
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.init import InitOptions, draft_of

COUNT, RANDOM = 60, np.random.default_rng(0)
LOG = pa.table({"item": RANDOM.integers(COUNT, size=400), "click": RANDOM.integers(2, size=400)})
CODES, AMOUNTS, VECTORS = RANDOM.integers(4, size=COUNT), 50 * RANDOM.random(COUNT), RANDOM.normal(size=(COUNT, 6))


def gappy(values):
    return [None if at % 7 == 0 else value for at, value in enumerate(values)]


PANDAS = {
    "band": ("category", pd.cut(AMOUNTS, [5, 10.5, 20, 50])),
    "maker": ("category", gappy(UUID(int=int(each)) for each in CODES)),
    "price": ("number", gappy(Decimal(f"{each:.2f}") for each in AMOUNTS)),
    "shelf": ("category", pd.array(gappy(CODES), "Int64")),
    "picture": ("vector", gappy(VECTORS.astype(np.float16))),
}
POLARS = {
    "tags": ("list", pl.Series([["a", str(each)] for each in CODES]).cast(pl.Array(pl.Categorical, 2))),
    "picture": ("vector", pl.Series(gappy(VECTORS.tolist())).cast(pl.Array(pl.Float32, 6))),
    "nested": (None, pl.Series([{"a": str(each)} for each in CODES]).cast(pl.Struct({"a": pl.Categorical}))),
}
MAKERS = {
    "pandas": (PANDAS, lambda columns: pd.DataFrame(columns).rename_axis("item")),
    "polars": (POLARS, lambda columns: pl.DataFrame(columns).with_row_index("item")),
}


@pytest.mark.parametrize("library", MAKERS)
def test_training_and_a_request_read_a_frame_alike(library):
    columns, make = MAKERS[library]
    frame = make({name: values for name, (_, values) in columns.items()})
    with as_files({"train": LOG, "items": frame}) as paths:
        spec = draft_of(InitOptions.of(label="click", item_id="item", **paths)).spec
        trained = load_dataset(spec, Path()).items
    kinds = {name: kind for name, (kind, _) in columns.items() if kind}
    assert {name: column.kind for name, column in spec.columns().items()} == {"item": "category"} | kinds
    sent = Reader(spec, kinds, {}).items(as_items(frame))
    for name in kinds:
        np.testing.assert_array_equal(sent.columns[name], trained.read(name, trained.index.find(sent.keys)))


def test_an_interval_is_text():
    assert as_items(pd.Series(pd.cut([7, 99], [5, 10.5]))) == ["5..10.5", None]


def test_a_row_of_vectors_that_is_all_nan_is_null():
    assert listed(np.array([[1, 2], [np.nan, np.nan]])) == [[1, 2], None]


def test_a_type_that_arrow_lacks_is_named():
    frame = pd.DataFrame({"flag": pd.arrays.SparseArray([0, 1])})
    with pytest.raises(RequestError, match="column flag"):
        as_items(frame)
    with pytest.raises(DataError, match="column flag"), as_files({"items": frame}):
        pass
