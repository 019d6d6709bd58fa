"""The parsers that log files and feedback share."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from coldrank.events.labels import parse_labels
from coldrank.events.times import parse_times
from coldrank.features.values import BadValue
from coldrank.spec import Csv

MOMENT = datetime(2024, 3, 1, tzinfo=UTC)
SECONDS = 1_709_251_200
SPELLINGS = [
    *map(str, (SECONDS, SECONDS * 10**3, SECONDS * 10**6, SECONDS * 10**9, f"{SECONDS}.0", f"{SECONDS:.18e}")),
    *("2024-03-01", "2024-03-01 00:00", "2024-03-01T00:00:00Z", "2024-03-01 02:00:00+02", "2024/3/1 0:00"),
    *("2024-03-01 00:00:00.000000001", "2024-03-01 01:00:00 Europe/Berlin", "2024-02-29 16:00:00 PST"),
    *("1 March 2024", "Fri, 01 Mar 2024 00:00:00 GMT", "Mar 1, 2024 12:00 AM", f" {SECONDS} "),
]


@pytest.mark.parametrize("value", [*SPELLINGS, SECONDS, SECONDS * 10**9, float(SECONDS), MOMENT, date(2024, 3, 1)])
def test_a_column_in_one_spelling(value):
    assert parse_times(pa.array([value] * 2), Csv()).tolist() == [SECONDS * 10**6] * 2


def test_a_value_reads_the_same_among_other_spellings():
    values = pa.chunked_array([SPELLINGS[:5], SPELLINGS[5:]])
    assert parse_times(values, Csv()).tolist() == [SECONDS * 10**6] * len(SPELLINGS)


def test_the_settings_of_a_time():
    assert parse_times(pa.array([5, 10**12]), Csv(time_unit="ms")).tolist() == [5000, 10**15]
    assert parse_times(pa.array([24030100]), Csv(time_format="%y%m%d%H")).tolist() == [SECONDS * 10**6]
    assert parse_times(pa.array(["1/3/24"]), Csv(day_first=True)).tolist() == [SECONDS * 10**6]


@pytest.mark.parametrize("wrong", [None, "", "noon", "nan", "inf", "1e30", "true", "01/02/2024", "2024-02-30"])
def test_a_bad_time_has_its_position(wrong):
    with pytest.raises(BadValue) as raised:
        parse_times(pa.array(["5", "5", wrong, wrong]), Csv())
    assert raised.value.position == 2


@pytest.mark.parametrize("values", [[1, 0], [1.0, 0.0], [True, False], ["y", "n"], [" TRUE", "No"], ["1,0", "0.00"]])
def test_spellings_of_a_label(values):
    assert parse_labels(pa.chunked_array([values, values])).tolist() == [True, False] * 2


@pytest.mark.parametrize("wrong", [None, "", "2", "maybe", "0.5"])
def test_a_bad_label_has_its_position(wrong):
    with pytest.raises(BadValue, match="is no label") as raised:
        parse_labels(pa.array(["1", "1", wrong, "7"]))
    assert raised.value.position == 2
