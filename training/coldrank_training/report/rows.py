"""The paper's table as text, for the page and for the terminal."""

from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.table import Table

from coldrank_training.selection.record import Row

PAPER_HEAD = ("Distilled", "GAUC", "AUC", "Recall", "Usable QPS", "RT p50 ms", "RT p99 ms")


def reported_split(splits: Collection[str]) -> str:
    return "test" if "test" in splits else "valid"


def paper_cells(row: Row) -> list[str]:
    quality, timing = row.quality[reported_split(row.quality)], row.timing
    speed = [f"{timing.usable_qps:,.0f}", f"{timing.p50_ms:.2f}", f"{timing.p99_ms:.2f}"] if timing else ["-"] * 3
    recall = "-" if row.recall is None else f"{row.recall:.1%}"
    return ["yes" if row.distilled else "no", f"{quality.gauc:.4f}", f"{quality.auc:.4f}", recall, *speed]


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*head, box=None)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=200).print(table)
