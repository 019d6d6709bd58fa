"""The estimate of a body's memory, against what the parser really allocates."""

import tracemalloc

import orjson
import pytest

from coldrank.errors import RequestError, TooLargeError
from coldrank.http.footprint import footprint

PLENTY = 10**12


@pytest.mark.parametrize(
    "value",
    [1.5, "ab", "жж", "😀" + "x" * 500, {}, [], [[[[1.5]]]], {"price": 1.5, "brand": "abc"}],
    ids=lambda value: ascii(value)[:20],
)
def test_the_estimate_covers_the_objects_and_is_not_far_above_them(value):
    body = orjson.dumps({"items": [value] * 20_000})
    tracemalloc.start()
    try:
        document = orjson.loads(body)
        allocated = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(document["items"]) == 20_000
    assert allocated < footprint(body, PLENTY, PLENTY) < 5 * allocated


@pytest.mark.parametrize("text", ['{[,:]}"', "\\", '\\"[', '"' * 7])
def test_brackets_and_quotes_inside_strings_count_as_text(text):
    marked, plain = (
        orjson.dumps({"items": [each * 9] * 20_000}) for each in (text, "x" * (len(orjson.dumps(text)) - 2))
    )
    assert footprint(marked, PLENTY, 20_000) == footprint(plain, PLENTY, 20_000)


def test_the_limit_on_entries_is_exact_and_names_the_field():
    body = orjson.dumps({"user": {"tags": [1] * 200_000}, "items": [[1, 2]] * 99_999, "bids": [1] * 100_000})
    assert footprint(body, PLENTY, 100_000)
    with pytest.raises(RequestError, match="bids: has over 99,999 entries"):
        footprint(body, PLENTY, 99_999)
    with pytest.raises(TooLargeError):
        footprint(body, len(body), PLENTY)
