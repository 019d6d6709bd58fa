"""What a request means."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldrank import Ranker
from coldrank.errors import RequestError

ASK = {"user": {"user_id": 3}, "context": {"tab": 1}}


@pytest.fixture(scope="module")
def ranker(bundle_path):
    with Ranker(bundle_path, device="cpu") as ranker:
        yield ranker


def scores(ranker, items, **more):
    return ranker.score(items=items, **ASK | more).scores


def test_ids_rows_and_columns_give_the_same_scores(ranker):
    rows = ranker.bundle.sample().items[:300]
    by_id = scores(ranker, [row["item_id"] for row in rows])
    assert len(set(by_id)) > 250
    assert scores(ranker, rows) == pytest.approx(by_id, abs=1e-4)
    assert scores(ranker, {name: [row[name] for row in rows] for name in rows[0]}) == pytest.approx(by_id, abs=1e-4)
    as_text = [{name: "|".join(v) if isinstance(v, list) else str(v) for name, v in row.items()} for row in rows]
    np.testing.assert_array_equal(scores(ranker, as_text), scores(ranker, rows))


@pytest.mark.parametrize(("sub_batch", "threads"), [(1, 1), (7, 3), (256, 2)])
def test_sub_batches_equal_one_batch(bundle_path, sub_batch, threads):
    items = [{"item_id": at} | ({"price": at} if at % 5 == 0 else {}) for at in range(900, 1500)]
    with (
        Ranker(bundle_path, device="cpu", sub_batch=10_000, threads=1) as whole,
        Ranker(bundle_path, device="cpu", sub_batch=sub_batch, threads=threads) as split,
    ):
        assert scores(split, items) == pytest.approx(scores(whole, items), abs=1e-4)


def test_threads_do_not_mix_their_requests(ranker):
    def ask(user):
        return scores(ranker, list(range(user, 1200)), user={"user_id": user}).tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(40))) == [ask(user) for user in range(40)]


def test_a_value_in_the_request_beats_the_table_and_null_does_not(ranker):
    plain, changed, null = scores(ranker, [{"item_id": 1}, {"item_id": 1, "price": 900}, {"item_id": 1, "price": None}])
    assert changed < plain == null
    assert scores(ranker, {"item_id": [1, 1], "price": [900, None]}) == pytest.approx([changed, plain], abs=1e-6)
    assert scores(ranker, [{"item_id": 1, "genres": []}]) != plain
    assert scores(ranker, [1], user={"user_id": 3, "age": None}) == pytest.approx([plain], abs=1e-6)
    assert scores(ranker, [1], user={"user_id": 3, "region": "elsewhere"}) != pytest.approx([plain], abs=1e-6)


def test_ids_are_echoed_as_sent_and_unknown_ones_counted(ranker):
    ranking = ranker.score(items=[7, "7", 7.0, "007", 2**70, 7], **ASK)
    assert ranking.items == [7, "7", 7.0, "007", 2**70, 7]
    assert [type(each) for each in ranking.items[:3]] == [int, str, float]
    assert ranking.unknown_items == 2
    assert ranking.scores[0] == ranking.scores[1] == ranking.scores[2] == ranking.scores[5] != ranking.scores[3]
    assert ranking.scores[3] == ranking.scores[4]


@pytest.mark.parametrize("top_k", [1, 10, 700, 5000])
@pytest.mark.parametrize("bidding", [False, True])
def test_top_k_is_a_stable_sort(ranker, top_k, bidding):
    items = [spell(at) for spell in (int, str) for at in range(500)]  # every score twice
    bids = [float(at % 4) for at in range(1000)] if bidding else [1.0] * 1000
    plain = scores(ranker, items).tolist()
    order = sorted(range(1000), key=lambda at: -plain[at] * bids[at])[:top_k]
    ranking = ranker.score(items=items, top_k=top_k, bids=bids if bidding else None, **ASK)
    assert ranking.items == [items[at] for at in order]
    assert ranking.scores.tolist() == [plain[at] for at in order]


def test_ignored_columns_are_accepted(ranker):
    noisy = scores(ranker, [{"item_id": 1, "play_time": [{}]}], context={"tab": 1, "click": 1, "time": "now"})
    assert noisy == scores(ranker, [1])


@pytest.mark.parametrize(
    ("request_", "field", "says"),
    [
        ({"user": {"agee": 3}}, "user.agee", "did you mean 'age'"),
        ({"user": {"price": 3}}, "user.price", "belongs under 'items'"),
        ({"user": {"age": "old"}}, "user.age", "expected a number"),
        ({"user": {"user_id": [1]}}, "user.user_id", "expected text or an integer"),
        ({"context": {"{0}": 1}}, "context.{0}", "no such column"),
        ({"items": [1, None]}, "items[1]", "id is required"),
        ({"items": [1, True]}, "items[1]", "expected an id"),
        ({"items": [1, {"item_id": 1}]}, "items[1]", "expected text or an integer"),
        ({"items": [{"item_id": 1}, 2]}, "items[1]", "expected an object"),
        ({"items": [{"item_id": 1}, {"price": 2}]}, "items[1].item_id", "id is required"),
        ({"items": [{"item_id": 1}, {"item_id": 1, "prize": 2}]}, "items[1].prize", "did you mean 'price'"),
        ({"items": {"item_id": [1, 2], "price": [1]}}, "items.price", "has 1 values"),
        ({"items": {"item_id": [1, 2], "price": [1, "x"]}}, "items.price[1]", "expected a number"),
        ({"items": {"item_id": 1}}, "items.item_id", "expected a list"),
        ({"items": "1,2"}, "items", "expected a list"),
        ({"items": [1] * 100_001}, "items", "past the limit"),
        ({"top_k": 0}, "top_k", "greater than or equal to 1"),
        ({"bids": [1.0, 2.0]}, "bids", "2 values for 1 items"),
        ({"bids": [-1.0]}, "bids.0", "greater than or equal to 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_field(ranker, request_, field, says):
    with pytest.raises(RequestError, match=says) as caught:
        ranker.score(**{"items": [1]} | request_)
    assert caught.value.field == field


category = st.none() | st.integers() | st.text(max_size=4)
number = st.none() | st.floats(allow_nan=False) | st.integers(-(2**63), 2**63)
values = st.lists(st.sampled_from(["g1", "g2", "x", 3]), max_size=9)
item_rows = st.fixed_dictionaries(
    {"item_id": st.integers(0, 1300)}, optional={"brand": category, "price": number, "genres": values}
)
user_rows = st.fixed_dictionaries({}, optional={"user_id": category, "age": number, "liked_genres": values})


@settings(deadline=None, max_examples=60)
@given(user_rows, st.lists(item_rows, min_size=1, max_size=8))
def test_any_request_gets_probabilities_that_stand_alone(ranker, user, items):
    together = scores(ranker, items, user=user)
    assert ((together > 0) & (together < 1)).all()
    assert [scores(ranker, [item], user=user)[0] for item in items] == pytest.approx(together, abs=1e-4)
