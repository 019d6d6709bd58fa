"""The paper's table as text, for the page and for the terminal."""

from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table

from coldrank.spec import Spec, is_timed
from coldrank_training.ranking_metrics import headline
from coldrank_training.selection.record import Row


def reported_split(splits: Collection[str]) -> str:
    return "test" if "test" in splits else "valid"


def about_feedback(spec: Spec) -> str:
    """Why the refitted model's figures may be far below the others. Empty if they were measured alike."""
    if not (spec.data.test and spec.data.label and any(map(is_timed, spec.all_features().values()))):
        return ""
    return (
        'The figures marked "refitted" are those of a server that gets no feedback, while the others mostly assume '
        "feedback, so do not compare them. `coldrank evaluate --replay` measures the final model with feedback."
    )


def paper_head(row: Row) -> list[str]:
    metrics = headline(row.quality["valid"])
    return ["Distilled", *metrics, "Teacher's top 10", "CPU ms", "Usable QPS", "RT p50 ms", "RT p99 ms"]


def paper_cells(row: Row) -> list[str]:
    quality, timing = row.quality[reported_split(row.quality)], row.timing
    figures = [(figure, ".4f") for figure in headline(quality, like=row.quality["valid"]).values()]
    figures.append((row.recall, ".1%"))
    speeds = ("cpu_ms_per_request", ".2f"), ("usable_qps", ",.0f"), ("p50_ms", ".2f"), ("p99_ms", ".2f")
    figures += [(timing and getattr(timing, name), form) for name, form in speeds]
    return [
        "yes" if row.distilled else "no",
        *("-" if value is None else format(value, form) for value, form in figures),
    ]


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*head, box=None)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=200).print(table)
