"""Reading an object of columns in the core, against the general parser."""

import json

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldrank.column_text import ColumnText, scan_columns
from coldrank.errors import RequestError
from coldrank.features.values import key_of
from coldrank.request import ScoreRequest, parse_json

many = settings(max_examples=200, deadline=None)
values = st.one_of(
    st.none(),
    st.integers(-(2**65), 2**65),
    st.floats(),
    st.sampled_from([True, "", "7", "7.0", " a", "é", 'a"b', "true", "]", [1], {"a": [2]}]),
    st.text("ab1.-e", max_size=6),
)


def outcome(parse, body):
    try:
        request = parse(body)
    except RequestError as error:
        return str(error)
    for name, column in request.items.items() if isinstance(request.items, dict) else ():
        if isinstance(column, ColumnText):
            request.items[name] = plain = list(column)
            assert len(column) == len(plain)
            if ids := column.as_ids():
                assert (ids.keys.tolist(), list(ids)) == (list(map(key_of, plain)), plain)
            if (numbers := column.as_numbers()) is not None:
                assert not any(isinstance(value, str) for value in plain)
                np.testing.assert_array_equal(numbers, np.array(plain, float))
    return repr(dict(request))


def assert_read_alike(body):
    assert outcome(ScoreRequest.parse, body) == outcome(lambda text: ScoreRequest.of(parse_json(text)), body)


def column_of(texts):
    return ScoreRequest.parse(b'{"items":{"x":[%b]}}' % ",".join(texts).encode()).items["x"]


def test_numbers_of_every_length_are_read_to_the_last_bit():
    random = np.random.default_rng(0)
    doubles = random.normal(size=20_000) * 10.0 ** random.integers(-5, 12, 20_000)
    texts = [*map(repr, doubles.tolist()), *(f"{each:.18e}" for each in doubles[np.abs(doubles) > 1e-8])]
    texts += [f"{each:.{at % 6}f}" for at, each in enumerate(doubles)]
    # Each of these lies halfway between two doubles, or next to such a number.
    texts += [f"{2**53 + at}{end}" for at in range(8) for end in ("", ".0", ".001")] + ["4503599627370497.5"]
    texts += ["0", "-0", "0.0", "0e5", "1E+2", "1e22", "1e-27", "9999999999999999999", "0.000000000000000000001"]
    assert column_of(texts).as_numbers().tolist() == list(map(float, texts))


@pytest.mark.parametrize("text", ["1e-28", "1e23", "0.12345678901234567891", "9007199254740993e1", '"1"'])
def test_a_harder_number_is_left_to_the_general_parser(text):
    column = column_of(["1", text])
    assert (column.as_numbers(), list(column)) == (None, [1, orjson.loads(text)])


def test_text_is_plain_only_if_each_of_its_bytes_is():
    for byte in range(256):
        body = b'{"items":{"x":["a%cz"]}}' % byte
        assert (scan_columns(body) is not None) == (32 <= byte <= 126 and byte not in b'"\\')


def test_only_the_plain_columns_stay_text():
    items = {"id": [1, "b"], "tags": [["x"], []], "name": ["é", "e"], "source": ["ann", None]}
    found = ScoreRequest.parse(orjson.dumps({"user": {"id": [3]}, "items": items, "where": {"id": [1]}}))
    assert [name for name, column in found.items.items() if isinstance(column, ColumnText)] == ["id", "source"]
    assert (found.user, found.where, found.size()) == ({"id": [3]}, {"id": [1]}, 2)
    assert found.items["source"].as_ids().keys.tolist() == [key_of("ann"), key_of(None)]


@many
@given(st.dictionaries(st.sampled_from(["a", "b", "é", "items"]), st.lists(values, max_size=3) | values), st.booleans())
def test_any_columns_are_read_as_the_general_parser_reads_them(items, is_spread):
    assert_read_alike(json.dumps({"items": items, "top_k": 3}, indent=1 if is_spread else None).encode())


@many
@given(st.data())
def test_so_is_a_damaged_body(data):
    body = bytearray(b'{"user":{"a":[1]},"items":{"a":[10,"x",null],"b":[-0.25e1,3.5,7]},"top_k":2}')
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(0, len(body) - 1))
        body[at : at + data.draw(st.integers(0, 2))] = data.draw(st.text('[]{}:,"\\.e-+0 n', max_size=2)).encode()
    assert_read_alike(bytes(body))


@pytest.mark.parametrize(
    "items",
    [
        '{"a":[1],"a":[2]}',
        '{"a":[1],"a":[[2]]}',
        '{"a":[1],"a":[]}',
        '{"a":[[1]],"a":[2]}',
        '{"a":[1],"\\u0061":[2]}',
        '{"a":[1]},"items":{"b":[2]}',
        '{"a":[1]},"items":[2]',
        '{"a":[1e999]}',
        '{"a":[01]}',
        '{"a":[1,]}',
        json.dumps({f"c{at}": [at] for at in range(70)}),
    ],
)
def test_so_are_odd_objects(items):
    assert_read_alike(b'{"items":%b}' % items.encode())
