"""What training keeps of the items beside the model's inputs."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coldrank.features.values import MISSING, key_of
from coldrank.spec import Spec
from coldrank_training.data.attributes import read_attributes


def read(folder, ids, **data):
    data = {"train": "log.parquet", "item_id": "item", "label": "click"} | data
    return read_attributes(Spec(data=data, features={"item": {"item": "category", "price": "number"}}), folder, ids)


def ids_of(attributes):
    keys = attributes.table.index.keys
    return attributes.ids(keys, np.arange(len(keys)))


def test_the_other_columns_of_a_csv_table(tmp_path):
    (tmp_path / "items.csv").write_text(
        "item,price,In Stock,weight,added,tags,story\n"
        f"2,5,true,1.5,2024-01-02,a|b,{'x' * 5000}\n"
        "1,6,false,,1970-01-02,c,short\n"
    )
    attributes, notes = read(tmp_path, [1, 2, 3], items="items.csv", ignore=["in_stock"])
    kinds = {"in_stock": "category", "weight": "number", "added": "time", "tags": "list", "story": "category"}
    assert ({name: column.kind for name, column in attributes.kinds.items()}, notes) == (kinds, [])
    columns = attributes.table.columns
    assert columns["in_stock"][:, 0].tolist() == [0, 1, MISSING]
    np.testing.assert_array_equal(columns["weight"][:, 0], [np.nan, 1.5, np.nan])
    assert columns["added"][0, 0] == 86_400
    assert columns["tags"][:2].tolist() == [[key_of("c"), MISSING], [key_of("a"), key_of("b")]]
    assert columns["story"][:2, 0].tolist() == [key_of("short"), key_of("x" * 4096)]
    assert ids_of(attributes) == [1, 2, 3]


def test_a_column_that_cannot_be_read_is_left_out_with_a_note(tmp_path):
    (tmp_path / "items-1.csv").write_text("item,weight,colour\n1,1.5,red\n")
    (tmp_path / "items-2.csv").write_text("item,weight,colour\n2,heavy,blue\n")
    attributes, [note] = read(tmp_path, [1, 2], items="items-*.csv")
    assert "`where` cannot read the column 'weight'" in note
    assert attributes.table.columns.keys() == {"colour"}
    assert attributes.table.columns["colour"][:, 0].tolist() == [key_of("red"), key_of("blue")]


@pytest.mark.parametrize(
    ("stored", "sampled"), [(["1", "2"], [1, 2]), (["1", "007"], [1, "007"]), ([1, 2**60], [1, str(2**60)])]
)
def test_ids_keep_the_type_that_the_log_gave_them(tmp_path, stored, sampled):
    pq.write_table(pa.table({"item": stored, "click": [0, 1]}), tmp_path / "log.parquet")
    assert ids_of(read(tmp_path, sampled)[0]) == stored
