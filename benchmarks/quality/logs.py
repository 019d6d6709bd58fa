"""A prepared data set. Its columns say how it is judged."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

Row = dict[str, Any]


class Log:
    """The folder holds `train`, `valid`, `test` and perhaps `users` and `items`, as Parquet.

    A log has the columns `user_id`, `item_id` and `time`, and may have `label` and `request_id`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.columns = pq.read_schema(self.file("train")).names
        self.has_label, self.has_requests = "label" in self.columns, "request_id" in self.columns

    def file(self, name: str) -> Path:
        return self.folder / f"{name}.parquet"

    def init_options(self) -> list[str]:
        files = [name for name in ("train", "valid", "test", "users", "items") if self.file(name).exists()]
        roles = [name for name in ("label", "request_id", "user_id", "item_id", "time") if name in self.columns]
        return [
            *(f"--{name}={self.file(name)}" for name in files),
            *(f"--{name.replace('_', '-')}={name}" for name in roles),
        ]

    def rows(self, *splits: str, columns: list[str] | None = None) -> list[Row]:
        return [row for split in splits for row in pq.read_table(self.file(split), columns=columns).to_pylist()]

    @cached_property
    def test(self) -> list[Row]:
        return self.rows("test")

    def chosen(self, split: str = "test") -> dict[Any, set[str]]:
        """The distinct items in a split of a log of positives, for each user who has a row in an earlier split."""
        earlier = ("train", "valid") if split == "test" else ("train",)
        known, items = {row["user_id"] for row in self.rows(*earlier, columns=["user_id"])}, defaultdict(set)
        for row in self.rows(split, columns=["user_id", "item_id"]):
            if row["user_id"] in known:
                items[row["user_id"]].add(str(row["item_id"]))
        return dict(items)


def grouped(rows: list[Row], names: Iterable[str]) -> dict[tuple[Any, ...], list[int]]:
    """The positions of the rows that agree in some columns, in the order of each group's first row."""
    groups, names = defaultdict(list), list(names)
    for at, row in enumerate(rows):
        groups[tuple(row[name] for name in names)].append(at)
    return dict(groups)
