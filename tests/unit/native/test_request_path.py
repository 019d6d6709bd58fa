"""Reading ids, looking them up and taking the top k in the core, against the plain Python that does the same."""

import json

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldrank.errors import RequestError, StoreError
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, key_of
from coldrank.ids import Ids, scan_ids
from coldrank.request import ScoreRequest, parse_json
from coldrank.top_k import best_first

many = settings(max_examples=300, deadline=None)
EDGES = [
    0,
    1,
    -1,
    2**63 - 1,
    2**63,
    -(2**63) + 1,
    -(2**63),
    -(2**63) - 1,
    2**64 - 1,
    2**64,
    10**19,
    10**8,
    10**16,
    10**40,
]
SPELLINGS = [
    "",
    " ",
    "7 ",
    " 7",
    "007",
    "-0",
    "-",
    "7.0",
    "7.00",
    "7.5",
    "7.",
    "true",
    "False",
    "TRUE",
    "tRue",
    "é",
    'a"b',
]
ids = st.one_of(
    st.integers(-(2**65), 2**65),
    st.sampled_from([*EDGES, *map(str, EDGES), *SPELLINGS, True, None, 1.0, 2.5, [], {}]),
    st.text("0123456789.- eE", max_size=22),
    st.text(st.characters(min_codepoint=32, max_codepoint=127), max_size=140),
)


def outcome(parse, body):
    try:
        request = parse(body)
    except RequestError as error:
        return str(error)
    if isinstance(request.items, Ids):
        assert request.items.keys.tolist() == list(map(key_of, request.items))
        assert MISSING not in request.items.keys
        request.items = list(request.items)
    return repr(dict(request))


def assert_read_alike(body):
    assert outcome(ScoreRequest.parse, body) == outcome(lambda text: ScoreRequest.of(parse_json(text)), body)


def test_plain_ids_of_every_length_are_read_by_the_core():
    random = np.random.default_rng(0)
    texts = ["x" + "".join(random.choice(list("abcXYZ019-_/:. "), size)) + "y" for size in range(127)] + ["q"]
    numbers = [sign * int("1234567890123456789"[:size]) for size in range(1, 20) for sign in (1, -1)] + [0, 2**64 - 1]
    items = [*texts, *numbers, *map(str, numbers), "007"]
    for body in (
        orjson.dumps({"items": items}),
        json.dumps({"user": {"items": [1]}, "items": items}, indent=2).encode(),
    ):
        found = ScoreRequest.parse(body).items
        assert isinstance(found, Ids)
        assert (found.keys.tolist(), list(found), found[-2]) == (list(map(key_of, items)), items, items[-2])
        assert orjson.loads(found[np.array([3, 0])].json()) == [items[3], items[0]]
        assert list(found[:0]) == []
    assert scan_ids(b'{"items":[1,2,3]}', 2) is None


@many
@given(st.lists(ids, max_size=4), st.sampled_from([None, 1]))
def test_any_ids_are_read_as_the_general_parser_reads_them(items, indent):
    assert_read_alike(json.dumps({"user": {"a": '"items":[1]'}, "items": items, "top_k": 3}, indent=indent).encode())


@pytest.mark.parametrize(
    "body",
    [
        b'{"items":[1],"items":[2]}',
        b'{"items":[1],"items":[]}',
        b'{"items":[1],"\\u0069tems":[2]}',
        b'{"items":[1],"top_k":0}',
        b'[{"items":[1]}]',
        b'["items":[1]]',
        b'{"items":[1]}{"items":[2]}',
        b'{"context":{"a":"\\\\"},"items":[1e3, 01, 1.]}',
        b'\xef\xbb\xbf{"items":[1]}',
        b"",
    ],
)
def test_odd_bodies_are_read_as_the_general_parser_reads_them(body):
    assert_read_alike(body)


def test_a_body_that_is_cut_or_has_one_byte_changed_is_read_as_the_general_parser_reads_it():
    body = b'{"user":{"a":"\\"]"},"items": [12345678901, "ab", -5 ,"7"],"top_k":2}'
    for at in range(len(body)):
        assert_read_alike(body[:at])
        for other in (b"", *(bytes([each]) for each in b'"\\[]{},:0-. e\n\x00\xff')):
            assert_read_alike(body[:at] + other + body[at + 1 :])


@pytest.mark.parametrize("size", [1, 2, 31, 33, 5000])
def test_the_lookup_agrees_with_a_dictionary(size):
    random = np.random.default_rng(size)
    keys = random.permutation(
        np.unique(np.append(random.integers(-(2**62), 2**62, size // 2), np.arange(size - size // 2)))
    )
    index, places = KeyIndex(keys), {key: at for at, key in enumerate(keys.tolist())}
    wanted = np.concatenate([keys, keys + 1, [MISSING, 2**63 - 1]])
    for some in (wanted, wanted[:0], wanted[:1], wanted[::2], wanted.reshape(2, -1)):
        expected = [places.get(key, -1) for key in some.ravel().tolist()]
        assert index.find(some, 2).ravel().tolist() == index._find_in_numpy(some).ravel().tolist() == expected


def test_a_damaged_index_is_an_error():
    keys = np.arange(100)
    slots = KeyIndex(keys).slots
    for damaged in (slots[:50], np.full_like(slots, 100), np.zeros_like(slots), slots.astype(np.int8)):
        with pytest.raises(StoreError, match="damaged"):
            KeyIndex(keys, damaged).find(keys + 1)


@many
@given(st.lists(st.floats(allow_nan=False) | st.sampled_from([0.0, 0.5, -1.0]), max_size=40), st.integers(1, 45))
def test_the_top_k_of_any_values_is_that_of_a_stable_sort(values, count):
    assert (
        best_first(np.array(values), count).tolist() == sorted(range(len(values)), key=lambda at: -values[at])[:count]
    )


@pytest.mark.parametrize("count", [1, 100, 9999, 10_000])
def test_the_top_k_of_many_values_is_that_of_a_stable_sort(count):
    random = np.random.default_rng(count)
    for values in (random.random(10_000, np.float32), random.integers(5, size=10_000), random.lognormal(0, 30, 10_000)):
        np.testing.assert_array_equal(best_first(values, count), np.argsort(-values, kind="stable")[:count])
