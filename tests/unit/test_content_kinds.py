"""The kinds `text` and `vector`: what each makes of raw values."""

import numpy as np
import pyarrow as pa
import pytest

from coldrank.features.values import BadValue, is_missing, to_column
from coldrank.kinds import recognised
from coldrank.kinds.projection import Projection
from coldrank.kinds.text import words_of
from coldrank.spec import Column, Spec

TEXT, VECTOR = Column(kind="text"), Column(kind="vector")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RED Mug, red mug! (2-pack)", "red mug 2 pack"),
        ("Crème Brûlée / Cre\u0300me", "creme brulee"),
        ("Straße STRASSE Łódź Øl İstanbul", "strasse lodz ol istanbul"),
        ("ΟΔΌΣ οδος Ёлка", "οδοσ елка"),
        ("\uff35\uff33\uff22 \ufb01lter Acme™ co\u00adop a\u200bb", "usb filter acme coop a b"),
        ("l\u2019été_d'or", "l ete d or"),
        ("无线耳机", "无线 线耳 耳机 无 线 耳 机"),
        ("iPhone用ケース", "iphone 用ケ ケー ース 用"),
        ("ﾊﾞｯｸﾞ バック", "バッ ッグ ック"),
        ("가방을", "가방 방을"),
        ("สวัสดี", "สวั วัส สดี"),
        ("हिंदी किताब", "हिंदी किताब"),
        ("كِتَاب كتاب", "كتاب"),
        ("hot🔥🔥deal", "hot 🔥 deal"),
        (" ?! ", ""),
    ],
)
def test_words(text, words):
    assert words_of(text) == words.split()


def test_text_is_read_alike_from_a_file_and_a_request():
    titles = ["Red MUG", None, "", "1984", "mug " * 5000]
    from_file = to_column(pa.array(titles), TEXT)
    assert is_missing(from_file).tolist() == [False, True, True, False, False]
    np.testing.assert_array_equal(from_file, to_column(["red, mug.", float("nan"), "-", 1984, "Mug"], TEXT))
    with pytest.raises(BadValue, match="expected text") as error:
        to_column(["mug", ["mug"]], TEXT)
    assert error.value.position == 1


NUMBERS = [0.5, -1.25, 3e-05, 2.0]
PRINTED = [
    "[0.5, -1.25, 3e-05, 2.0]",
    "[ 5.00e-01 -1.25e+00\n  3.00e-05  2.00e+00]",
    "array([ 0.5 , -1.25,  3.e-05,  2.  ], dtype=float32)",
    "[np.float32(0.5), np.float32(-1.25), np.float32(3e-05), np.float32(2.0)]",
    "tensor([[0.5, -1.25, 3e-05, 2.0]], device='cuda:0')",
    "DenseVector([0.5, -1.25, 3.0E-5, 2.0])",
    "c(0.5, -1.25, 3e-05, 2)",
    "{0.5,-1.25,3e-05,2}",
    '["0.5","-1.25","3e-05","2"]',
    " 0.5,-1.25,0.00003,2 ",
    "0.5 -1.25 3e-05 2",
    "0.5|-1.25|3e-05|2",
    "0,5;-1,25;3e-05;2",
    "0,5 -1,25 0,00003 2",
]


@pytest.mark.parametrize("text", PRINTED)
def test_a_vector_as_programs_print_it(text):
    values = pa.array([text, None, "", "NA", "[]"])
    column = to_column(values, VECTOR)
    np.testing.assert_array_equal(column[0], np.float32(NUMBERS))
    assert (column.dtype, is_missing(column).tolist()) == (np.float32, [False, True, True, True, True])
    assert recognised(values) == "vector"


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 4)])
def test_arrow_lists_and_python_values_agree(kind):
    rows = [[9.0] * 4, NUMBERS, None, NUMBERS[::-1]]
    expected = to_column([np.array(NUMBERS), None, tuple(NUMBERS[::-1])], VECTOR)
    np.testing.assert_array_equal(to_column(pa.array(rows, kind)[1:], VECTOR), expected)
    assert expected[2].tolist() == np.float32(NUMBERS[::-1]).tolist()


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        ([1, 2, 3], "expected a vector of 2 numbers, got 3"),
        ([1, None], "index 1 is null or not finite"),
        ([float("inf"), 1], "index 0 is null or not finite"),
        ("[nan, 1]", "index 0 is null or not finite"),
        ([1, -1e300], "index 1 is past the limit"),
        ([1, 10**400], "expected a list of numbers"),
        ([1, "x"], "expected a list of numbers"),
        ([[1, 2], [3, 4]], "expected a list of numbers"),
        ({"a": 1}, "expected a list of numbers"),
        (0.5, "expected a list of numbers"),
        ("[0.1 ... 0.9]", "shortened"),
        ([0.5] * 4097, "past the limit of 4,096"),
    ],
)
def test_a_wrong_vector_is_named_by_its_position(wrong, problem):
    with pytest.raises(BadValue, match=problem) as error:
        to_column([[1, 2], None, wrong, [3, 4]], VECTOR)
    assert error.value.position == 2


@pytest.mark.parametrize(
    "values", [[[1, 2], [3, 4]], [[1.0, 2.0]], ["1,5", "2,5"], ["3.5 4.5"], ["1|2|3|4"], ["a b c d"], [[0.5], [0.5, 1]]]
)
def test_what_is_no_vector(values):
    assert recognised(pa.array(values)) != "vector"


def test_the_components_are_those_of_the_singular_value_decomposition():
    random = np.random.default_rng(0)
    vectors = (random.normal(size=(500, 6)) * [9, 7, 5, 3, 2, 1] @ random.normal(size=(6, 200)) + 40).astype(np.float32)
    left, spreads, _ = np.linalg.svd(vectors - vectors.mean(axis=0, dtype=np.float64), full_matrices=False)
    expected = left[:, :4] * spreads[:4]
    found = Projection(Projection.fit(vectors, 4))(vectors)
    np.testing.assert_allclose(np.abs(found) / found.std(), np.abs(expected) / expected.std(), atol=2e-3)
    assert Projection.count_in(Projection.fit(vectors, 64)) == 6


@pytest.mark.parametrize(
    ("section", "feature", "problem"),
    [
        ("cross", {"similarity": ["taste", "pictur"]}, "did you mean 'picture'"),
        ("cross", {"similarity": ["brands", "picture"]}, "'brands' is neither a vector nor a history of the item id"),
        ("cross", {"similarity": ["picture", "picture"]}, "needs one vector of the item"),
        ("item", {"similarity": ["taste", "picture"]}, "belongs under features.cross"),
        ("cross", {"combine": ["taste", "brand"]}, "'taste' is a vector"),
        ("item", {"kind": "vector", "length": 4097}, "4096"),
        ("item", {"kind": "text", "separator": ","}, "separator does not apply to a text"),
    ],
)
def test_a_wrong_spec_says_what_is_wrong(section, feature, problem):
    data = {"train": "log.csv", "label": "click", "user_id": "user", "item_id": "item", "time": "time"}
    features = {
        "user": {"taste": "vector", "brands": {"history": "brand"}},
        "item": {"picture": "vector", "brand": "category"},
        "cross": {},
    }
    features[section]["wrong"] = feature
    with pytest.raises(ValueError, match=problem):
        Spec.model_validate({"data": data, "features": features})
