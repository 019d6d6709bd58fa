"""A bundle's sample holds nobody's row, and still makes realistic requests."""

import csv
import json

import numpy as np
import pytest

from coldrank import Ranker
from coldrank.bench.requests import draw_requests
from coldrank.bundle.bundle import Bundle
from coldrank.features.values import to_keys
from support import train_quickly

PEOPLE = [
    {
        "user_id": f"person{at}",
        "email": f"person{at}@example.com",
        "salary": 30_000.25 + 7 * at,
        "city": f"city{at % 10}",
        "zip": f"0{at % 10}100",
        "interests": f"topic{at % 10}|secret{at}",
    }
    for at in range(200)
]
SPEC = """
data: {train: log.csv, user_id: user_id, item_id: item_id, label: click}
features:
  user: {user_id: category, email: category, salary: number, city: category, zip: category, interests: list}
  context: {tab: category, search: category}
  item: {item_id: category}
model: {embedding_size: 4, hidden: [8]}
train: {epochs: 1}
"""


@pytest.fixture(scope="module")
def bundle(built):
    def make(folder):
        folder.mkdir()
        random = np.random.default_rng(0)
        rows = [
            PEOPLE[at % 200] | {"tab": at % 3, "search": f"secret{at // 2}", "item_id": item, "click": click}
            for at, (item, click) in enumerate(random.integers([30, 2], size=(3000, 2)).tolist())
        ]
        with (folder / "log.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        (folder / "spec.yaml").write_text(SPEC)
        train_quickly(folder / "spec.yaml", "lr").export(folder / "bundle")

    return Bundle(built("people", make) / "bundle")


def test_no_file_spells_an_id_or_a_value_of_one_person(bundle):
    for name in bundle.folder.files:
        content = bundle.folder.file(name).read_bytes()
        assert (name, b"person" in content, b"secret" in content) == (name, False, False)


def test_the_stored_users_have_common_values_in_new_combinations(bundle):
    stored = json.loads(bundle.folder.file("sample.json").read_text())
    users = stored["users"]
    assert {tuple(user) for user in users} == {("salary", "city", "zip", "interests")}
    assert {user["city"] for user in users} == {f"city{at}" for at in range(10)}
    assert {user["salary"] for user in users} <= set(bundle.snapshot.encoder.statistics.edges["salary"])
    assert {len(user["interests"]) for user in users} == {2}
    assert np.mean([user["city"][-1] == user["zip"][1] for user in users]) < 0.25  # of real users, it holds for all
    assert {json.dumps(context) for context in stored["contexts"]} == {'{"tab": 0}', '{"tab": 1}', '{"tab": 2}'}


def test_load_requests_name_known_users_and_codes_keep_their_zeros(bundle):
    requests = [json.loads(body) for body in draw_requests(bundle, 10, 50)]
    ids = {request["user"]["user_id"] for request in requests}
    assert len(ids) > 30
    assert ids <= set(to_keys([person["user_id"] for person in PEOPLE]).tolist())
    assert bundle.card.digits == {"zip": 5}
    with Ranker(bundle, device="cpu") as ranker:
        by_name, by_key = (
            ranker.score(user={"user_id": each}, items=[1, 2]) for each in ("person0", *to_keys(["person0"]).tolist())
        )
        np.testing.assert_array_equal(by_name.scores, by_key.scores)
        assert ranker.engine.name == "native"
