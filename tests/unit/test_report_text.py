"""What the printed tables and the report's charts show of several labels, and of the user's own names."""

import numpy as np
import pytest

from coldrank.bundle.card import LabelQuality, Quality
from coldrank_training.report.charts import calibration_chart
from coldrank_training.report.rows import paper_cells, paper_head, print_table
from coldrank_training.selection.record import Row


def quality(**gaucs):
    objectives = {name: LabelQuality(mean=0.1, auc=0.5, gauc=gauc) for name, gauc in gaucs.items()}
    return Quality(rows=9, auc=0.8, gauc=0.7, logloss=0.5, calibration=1, objectives=objectives)


def test_a_selections_table_has_each_label_even_if_the_test_rows_lack_one():
    qualities = {"valid": quality(buy=0.61, watch=0.62), "test": quality(watch=0.63)}
    row = Row(name="COLD", about="", distilled=False, quality=qualities, recall=None, timing=None)
    cells = dict(zip(paper_head(row), paper_cells(row), strict=True))
    assert [cells[title] for title in ("GAUC", "buy GAUC", "watch GAUC")] == ["0.7000", "-", "0.6300"]


@pytest.mark.parametrize("name", ["home:star:top", "[bold]x"])
def test_a_value_is_printed_as_it_is(name, capsys):
    print_table(["surface"], [[name]])
    assert name in capsys.readouterr().out


def test_a_chart_takes_a_labels_name_as_text():
    chart = calibration_chart(np.array([[0.1, 0.2], [0.3, 0.3]]), "test", "spend_$_<b>_$")
    assert "mean of spend_$_&lt;b&gt;_$" in chart
