"""An accent may be one character with its letter, or a character of its own."""

import json
import tarfile
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from xxhash import xxh3_64_intdigest

from coldrank import Ranker
from coldrank.features.values import to_column
from coldrank.request import ScoreRequest
from coldrank.spec import Column, load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.run import Run
from live_support import Live

COMPOSED, DECOMPOSED = (normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.mark.parametrize(
    ("kind", "spell"),
    [
        ("category", str),
        ("list", lambda text: [text]),
        ("list", lambda text: f"a|{text}"),
        ("list", lambda text: json.dumps([text])),
    ],
)
@pytest.mark.parametrize("container", [list, pa.array])
def test_both_forms_are_one_value(kind, spell, container):
    composed, decomposed, bare = to_column(container(map(spell, (COMPOSED, DECOMPOSED, "cafe"))), Column(kind=kind))
    assert composed.tolist() == decomposed.tolist() != bare.tolist()


def test_a_log_finds_the_items_that_its_table_writes_in_the_other_form(tmp_path):
    log = {"item": [COMPOSED, "tea", DECOMPOSED] * 40, "click": [0, 1] * 60}
    pq.write_table(pa.table(log), tmp_path / "log.parquet")
    pq.write_table(pa.table({"item": [DECOMPOSED, "tea"], "price": [3.0, 2.0]}), tmp_path / "items.parquet")
    data = {"train": "log.parquet", "items": "items.parquet", "item_id": "item", "label": "click"}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"data": data, "features": {"item": {"price": "number"}}}))
    dataset = load_dataset(load_spec(tmp_path / "spec.yaml"), tmp_path)
    assert (len(dataset.items), set(dataset.every_row.read().columns["price"][:, 0])) == (2, {2.0, 3.0})


@pytest.mark.slow
def test_a_live_item_is_found_and_deleted_by_either_form(bundle_path, tmp_path):
    live = Live(bundle_path, tmp_path)
    live.writer.put("item", [{"item_id": DECOMPOSED, "price": 3}])
    ranking = live.rank([COMPOSED, DECOMPOSED])
    assert (ranking.items, ranking.unknown_items, len(set(ranking.scores))) == ([COMPOSED, DECOMPOSED], 0, 1)
    live.writer.delete("item", COMPOSED)
    assert live.rank([DECOMPOSED]).scores.tolist() == [0]


def test_a_stored_model_keeps_the_keys_that_it_was_trained_with(tmp_path):
    """Also once a later release has saved it again."""
    with tarfile.open(Path(__file__).with_name("formats") / "v2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    Run.load(tmp_path / "run").save(tmp_path / "saved again")
    key = np.uint64(xxh3_64_intdigest(DECOMPOSED.encode())).view(np.int64)
    user = {"user_id": DECOMPOSED, "region": DECOMPOSED, "liked_genres": [DECOMPOSED]}
    with Ranker(tmp_path / "bundle") as ranker:
        inputs = ranker.inputs(ScoreRequest.of({"user": user, "items": [DECOMPOSED]}))
    assert [inputs["item"]["item_id"][0, 0], *(inputs["user"][name][0, 0] for name in user)] == [key] * 4
    column = Run.load(tmp_path / "saved again").snapshot.spec.columns("item")["brand"]
    assert to_column(pa.array([DECOMPOSED]), column).tolist() == [[key]]
