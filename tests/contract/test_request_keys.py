"""Columns that may come in `user` or in `context`, and those that a request may carry to no effect."""

import pytest

from coldrank import Ranker
from coldrank.errors import RequestError
from live_support import altered


@pytest.fixture(scope="module")
def ranker(bundle_path):
    with Ranker(bundle_path, device="cpu") as ranker:
        yield ranker


def scores(ranker, **keys):
    return ranker.score(items=[1, 2, 3], **keys).scores.tolist()


@pytest.mark.parametrize(
    ("user", "context"),
    [
        ({"user_id": 7, "age": 70, "liked_genres": ["g1"], "tab": 2}, None),
        (None, {"user_id": 7, "age": 70, "liked_genres": ["g1"], "tab": 2}),
        ({"user_id": 7, "tab": 2}, {"age": 70, "liked_genres": ["g1"]}),
        (
            {"user_id": 7, "age": 70, "liked_genres": "g1"},
            {"user_id": "7", "age": 70.0, "liked_genres": ["g1"], "tab": 2},
        ),
        (
            {"user_id": 7, "age": 70, "tab": None, "play_time": 1},
            {"age": None, "liked_genres": "g1", "tab": 2, "play_time": 2},
        ),
    ],
)
def test_a_column_may_come_in_either_section(ranker, user, context):
    expected = scores(ranker, user={"user_id": 7, "age": 70, "liked_genres": ["g1"]}, context={"tab": 2})
    assert scores(ranker, user=user, context=context) == expected != scores(ranker, user={"user_id": 7})


@pytest.mark.parametrize(
    ("user", "context", "field"),
    [
        ({"tab": 1}, {"tab": 2}, "context.tab"),
        ({"user_id": 1}, {"user_id": 2}, "context.user_id"),
        ({"age": "old"}, {"tab": 2}, "user.age"),
        ({"age": "old"}, {"age": 2}, "user.age"),
        ({"tab": 2}, {"age": "old"}, "context.age"),
        ({"agee": 2}, {"tab": 2}, "user.agee"),
        ({"age": 2}, {"price": 2}, "context.price"),
    ],
)
def test_a_fault_is_named_where_it_was_sent(ranker, user, context, field):
    with pytest.raises(RequestError) as refusal:
        scores(ranker, user=user, context=context)
    assert refusal.value.field == field


def test_the_request_id_is_ignored(ranker, bundle_path, tmp_path):
    def with_request_id(name, text):
        return text.replace('"request_id": null', '"request_id": "page"') if name == "spec.json" else text

    with Ranker(altered(bundle_path, tmp_path / "bundle", with_request_id), device="cpu") as other:
        ranking = other.score(context={"page": 5}, items={"item_id": [1, 2, 3], "page": [5, 5, 5]})
    assert ranking.scores.tolist() == scores(ranker)
