"""Who and what a model's log held. No model reads this; it is the baseline that `evaluate` compares with."""

from dataclasses import dataclass
from typing import Self

from coldrank.bundle.folder import Draft, Folder
from coldrank.features.values import Array
from coldrank.spec import Strict


class Period(Strict):
    """In microseconds. Both are None for a log without times."""

    newest: int | None = None
    half_life: float | None = None


@dataclass(frozen=True)
class Activity:
    users: Array  # int64: the keys of those who have a row, ascending
    items: Array  # likewise
    totals: Array  # float64 [items, 3]: clicks, views, and the clicks as they have faded by the newest row
    period: Period

    def save(self, draft: Draft) -> None:
        for name in ("users", "items", "totals"):
            draft.array(f"activity/{name}", getattr(self, name))
        draft.document("activity/period", self.period)

    @classmethod
    def load(cls, folder: Folder) -> Self | None:
        """None for a folder that was written without it."""
        if "activity/period.json" not in folder.files:
            return None
        users, items, totals = (folder.array(f"activity/{name}") for name in ("users", "items", "totals"))
        return cls(users, items, totals, folder.document("activity/period", Period))
