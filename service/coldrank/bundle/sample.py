"""Raw values, spelt as a client would send them, from which examples and load tests draw their requests."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from pydantic import ConfigDict

from coldrank.spec import Strict

Row = dict[str, Any]


class SampleRows(Strict):
    """Rows hold the spec's raw columns of their section, id included, and leave out what is missing.

    A run's rows are real. A bundle stores made-up users, contexts and candidate values, with no user id.
    """

    model_config = ConfigDict(extra="ignore")

    users: list[Row]  # up to 1,000
    contexts: list[Row]  # up to 1,000
    items: list[Row]  # up to 2,000
    candidates: list[Row] = []  # noqa: RUF012  # up to 2,000, if the spec has that section

    def as_candidates(self, items: Sequence[Row]) -> list[Row]:
        """Some items, each with the candidate values of one of the sample's rows."""
        return [item | values for item, values in zip(items, cycle(self.candidates or [{}]))]


class Sample(SampleRows):
    item_ids: list[int | str]  # the whole catalog, in its order
