"""Raw values, keys and their lookup."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coldrank.features.hashing import codes, mix, salt, tuples, unmix
from coldrank.features.index import KeyIndex
from coldrank.features.values import MISSING, BadValue, key_of, to_column
from coldrank.kinds import kind_of
from coldrank.spec import Column

CATEGORY, NUMBER, LIST = (Column(kind=kind) for kind in ("category", "number", "list"))
int64s = st.integers(-(2**63) + 1, 2**63 - 1)
seeded = settings(derandomize=True, deadline=None, database=None)


def test_hashes_are_pinned_because_bundles_store_them():
    assert key_of("item_42") == 1029892779447281803
    keys = np.array([[7]])
    assert mix(keys, salt("a")).item() == 2786797764592053292
    assert codes(keys, salt("a")).item() == 81106489
    assert tuples([keys, keys + 1]).item() == 6493692206695649229


@seeded
@given(int64s)
def test_an_integer_is_one_key_however_it_is_spelt(value):
    spellings = [value, str(value), f" {value}.0 "] + ([float(value)] if abs(value) <= 2**53 else [])
    assert set(to_column(spellings, CATEGORY).ravel().tolist()) == {value}


def test_codes_that_only_look_alike_stay_apart():
    values = ["007", "7", "7.5", "1.10", "1.1", "+7", "a", "A", 2**53, 2**53 + 1, 2**64, 2**64 + 1, -(2**63) - 1]
    keys = to_column(values, CATEGORY).ravel().tolist()
    assert len(set(keys) - {MISSING}) == len(values)
    assert key_of(str(2**64)) == key_of(2**64)


def test_a_list_is_the_same_as_text():
    assert to_column([["A", 7], "A|7", " A | 7.0 |", ("A", None, "7")], LIST).tolist() == [[key_of("A"), 7]] * 4
    assert to_column(["1,2", "1|2"], Column(kind="list", separator=",")).tolist() == [[1, 2]] * 2
    assert to_column([[], "", None], LIST).tolist() == [[MISSING]] * 3


@pytest.mark.parametrize(
    ("text", "elements"),
    [
        ('["A|B", "K\\u00f6ln, \\"x\\"", null, 7]', ["A|B", 'Köln, "x"', 7]),
        ("""['A', "it's", None]""", ["A", "it's"]),
        ("['A' 'B c'\n 'D']", ["A", "B c", "D"]),
        ("[A, Children's film, NULL]", ["A", "Children's film"]),
        ("[ 1 22]", [1, 22]),
        (" [] ", []),
        ("[12. 13.]", [12, 13]),
        ("[ 0.5  -2.     nan\n 13.25]", [0.5, -2, 13.25]),
        ("[1.2e+01 1.3e+09]", [12, 1_300_000_000]),
        ("[ True False]", [True, False]),
        ("[12 None 13]", [12, 13]),
        ("[np.int64(12), np.uint8(13), np.float32(14.0), np.float64(nan), np.True_]", [12, 13, 14, 1]),
        ("""[np.str_('a, [b]'), np.str_("it's")]""", ["a, [b]", "it's"]),
        ("""['np.int64(12)', "12.", 'nan']""", ["np.int64(12)", "12.", "nan"]),
        ("array([12., 13.], dtype=float32)", [12, 13]),
        ("array(['a',\n       'b'], dtype='<U1')", ["a", "b"]),
        ("tensor([12, 13])", [12, 13]),
        ("(np.int64(12), 13)", [12, 13]),
        ("('a',)", ["a"]),
        ("()", []),
        ('{12,"a b",NULL}', [12, "a b"]),
        ("(US)", ["(US)"]),
        ("(a, b)|(c, d)", ["(a, b)", "(c, d)"]),
        ("{a}|{b}", ["{a}", "{b}"]),
        ("[A]|[B]", ["[A]", "[B]"]),
    ],
)
def test_a_printed_list_is_the_list(text, elements):
    assert to_column([text], LIST).tolist() == to_column([elements], LIST).tolist()


@pytest.mark.parametrize("padding", [0, -1, "<pad>"])
def test_padding_is_no_value_on_either_side(padding):
    column, fill = Column(kind="list", padding=padding), [padding] * 98
    own = ["12", "13"] if isinstance(padding, str) else [12, 13]
    lists = [fill + own, own + fill, own, fill]
    texts = ["|".join(map(str, each)) for each in lists]
    for values in (lists, pa.array(lists), texts, pa.array(map(str, lists))):
        assert to_column(values, column).tolist() == [[12, 13]] * 3 + [[MISSING] * 2]
    assert Column.model_validate(column.model_dump()) == column


def buckets_of(numbers):
    kind, column = kind_of(NUMBER), numbers[:, None]
    return kind.keys(column, kind.fit([column], len(column)))[:, 0]


@pytest.mark.parametrize("common", [[0.0], [20.0], [1e6], [0.0, 1.0, 50.0]])
def test_a_dominant_number_leaves_buckets_for_the_others(common):
    others = np.append(np.random.default_rng(0).lognormal(3, 1, 500), 1e5)
    buckets = buckets_of(np.concatenate([others, np.repeat(common, 10_000)]))
    assert not set(buckets[: len(others)]) & set(buckets[len(others) :])
    assert len(set(buckets[len(others) :])) == len(common)
    assert np.bincount(buckets[: len(others)]).max() <= len(others) / 12


def test_numbers_with_no_dominant_value_fill_sixteen_buckets_evenly():
    sizes = np.bincount(buckets_of(np.arange(1601.0) ** 2))
    assert sizes.tolist() == [0, *[100] * 16, 1]


def test_numbers():
    column = to_column([3, "3.5", " 1e3", None, "", True], NUMBER).ravel()
    np.testing.assert_array_equal(column, [3, 3.5, 1000, np.nan, np.nan, 1])


@pytest.mark.parametrize(
    ("bad", "column"),
    [
        *[(value, NUMBER) for value in ("abc", "1,5", "nan", "inf", "1_0", [1], {}, 10**400)],
        *[(value, CATEGORY) for value in ([1], {"a": 1}, 1e30, "x" * 5000)],
        *[(value, LIST) for value in ([[1]], {"a": 1}, [1] * 5000, "[  0   1   2 ... 997 998 999]")],
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_value_is_located(bad, column):
    with pytest.raises(BadValue) as caught:
        to_column([1, 2, bad], column)
    assert caught.value.position == 2


@pytest.mark.parametrize(
    ("column", "stored", "sent"),
    [
        (CATEGORY, pa.array(["a", None, " 7 ", "a", ""]), ["a", None, 7, "a", None]),
        (CATEGORY, pa.array(["b", "a", None]).dictionary_encode(), ["b", "a", None]),
        (CATEGORY, pa.array([2**53 + 1, None]), [2**53 + 1, None]),
        (CATEGORY, pa.array([2**64 - 1, 3], pa.uint64()), [2**64 - 1, 3]),
        (CATEGORY, pa.array([0.1, 7, None], pa.float32()), [0.1, 7, None]),
        (CATEGORY, pa.array([Decimal("1.50"), Decimal("2.00")]), ["1.50", 2]),
        (CATEGORY, pa.array([datetime.date(2024, 3, 1)]), ["2024-03-01"]),
        (CATEGORY, pa.array([True, None, False]), [1, None, 0]),
        (NUMBER, pa.array([3, None, 2**60 + 1]), [3, None, 2**60 + 1]),
        (NUMBER, pa.array(["1.5", "", None]), [1.5, None, None]),
        (NUMBER, pa.nulls(2), [None, None]),
        (LIST, pa.array([["a", None, "7"], None, [], ["b"]]), [["a", 7], None, [], ["b"]]),
        (LIST, pa.array([[9], [*range(100)], [None, 4]])[1:], [[*range(100)], [4]]),
        (LIST, pa.array(["a|b", None, "[1, 2]"]), [["a", "b"], None, [1, 2]]),
    ],
)
def test_an_arrow_array_reads_as_the_values_of_a_request(column, stored, sent):
    np.testing.assert_array_equal(to_column(stored, column), to_column(sent, column), strict=True)
    np.testing.assert_array_equal(to_column(pa.chunked_array([stored] * 2), column), to_column(sent * 2, column))
    assert to_column(stored[:0], column).shape == (0, 1)


@pytest.mark.parametrize(
    ("values", "column"),
    [
        (["1", "1", "abc", "x", "abc"], NUMBER),
        ([1.0, None, 1e30], CATEGORY),
        ([[1.0, 2.0], None, [3.0, 1e30]], LIST),
        ([[1], [], [1] * 5000], LIST),
    ],
)
def test_a_bad_value_in_an_arrow_array_is_located(values, column):
    with pytest.raises(BadValue) as caught:
        to_column(pa.array(values), column)
    assert caught.value.position == 2


@seeded
@given(st.lists(st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5), max_size=20))
def test_a_key_does_not_depend_on_its_neighbours(values):
    assert to_column(values, CATEGORY).ravel().tolist() == [to_column([value], CATEGORY).item() for value in values]


@seeded
@given(st.lists(int64s | st.integers(0, 50), unique=True), st.lists(int64s | st.integers(0, 50)))
def test_the_index_equals_a_dict(stored, others):
    asked, expected = [*stored, *others, MISSING], {key: at for at, key in enumerate(stored)}
    found = KeyIndex(np.array(stored, np.int64)).find(np.array(asked, np.int64))
    assert found.tolist() == [expected.get(key, -1) for key in asked]


def test_the_index_survives_keys_that_all_collide():
    inverse = pow(0x9E3779B97F4A7C15, -1, 2**64)
    keys = np.array([(2**64 - 1 - step) * inverse % 2**64 for step in range(120)], np.uint64).view(np.int64)
    assert KeyIndex(keys[:100]).find(keys).tolist() == [*range(100), *[-1] * 20]


@seeded
@given(st.lists(int64s, min_size=1))
def test_mixing_loses_nothing(keys):
    assert unmix(mix(np.array(keys), salt("x")), salt("x")).tolist() == keys
