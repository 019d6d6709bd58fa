"""What `init` makes of vectors and text."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from coldrank.errors import DataError
from coldrank_training.data.init import InitOptions, draft_of
from content_support import ITEMS, LENGTH, ROLES, World

WORLD = World(("vectors", "text"))
LOG = WORLD.log(1500)


def features_of(**options):
    draft = draft_of(InitOptions.of(**options))
    return draft.spec.features.model_dump(exclude_defaults=True), draft


def test_side_tables_give_vectors_text_and_similarities(tmp_path):
    options, random = WORLD.write(tmp_path, rows=1500), np.random.default_rng(0)
    words = np.array([f"word{at}" for at in "abcdefghijklmnopqrstuvwxyz"])
    others = {
        "sku": [f"Item {at}" for at in range(ITEMS)],
        "link": [f"https://shop.example/{words[at % 26]}/{at}" for at in range(ITEMS)],
        "maker": [f"{words[at % 20]} {words[at % 3 + 20]} Ltd" for at in range(ITEMS)],
        "tags": ["|".join(f"{word} tag" for word in random.choice(words, 3)) for _ in range(ITEMS)],
        "codes": random.integers(50, size=(ITEMS, 8)).tolist(),
        "sound": random.normal(size=(ITEMS, 5)).tolist(),
    }
    items = WORLD.items(range(ITEMS)) | others
    items["title"][3] += " | sale, 2 for 1"
    pq.write_table(pa.table(items), options["items"])
    users = pq.read_table(options["users"])
    pq.write_table(users.append_column("name", pa.array(WORLD.titles[: len(users)])), options["users"])
    features, draft = features_of(**options)
    kinds = {"picture": "vector", "sound": "vector", "title": "text", "maker": "category", "tags": "list"}
    assert features["item"].items() >= (kinds | {"codes": "list"}).items()
    assert (set(draft.ignored), draft.notes["picture"]) == ({"sku", "link", "name"}, f"{LENGTH} numbers")
    similar = [each["similarity"] for each in features["cross"].values() if "similarity" in each]
    assert similar == [("taste", "picture"), ("recent_item_id", "picture"), ("recent_item_id", "sound")]


def test_a_lone_csv_log_has_them_placed(tmp_path):
    users, items, searches = LOG["user_id"], LOG["item_id"] % 200, np.arange(1500) * 7 % 311
    columns = {
        "item_id": items,
        "taste": [str(each) for each in WORLD.tastes[users, :8]],
        "picture": [",".join(map(str, each)) for each in WORLD.pictures[items, :8]],
        "title": [WORLD.titles[at] for at in items],
        "search": [WORLD.titles[at] for at in searches],
    }
    csv.write_csv(pa.table(LOG | columns), tmp_path / "log.csv")
    features, _ = features_of(train=str(tmp_path / "log.csv"), label="click", context="search", **ROLES)
    found = [features[section][name] for section, name in (("user", "taste"), ("item", "picture"), ("item", "title"))]
    assert found == ["vector", "vector", "text"]
    assert features["cross"]["search_matches_title"] == {"match": ("search", "title")}


def test_a_wrong_vector_is_named(tmp_path):
    options, items = WORLD.write(tmp_path, rows=1500), WORLD.items(range(ITEMS))
    items["picture"][1200].pop()
    pq.write_table(pa.table(items), options["items"])
    with pytest.raises(DataError, match="'picture', data row 1201: expected a vector of 96 numbers, got 95"):
        features_of(**options)
