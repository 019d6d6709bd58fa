"""The exact figures of any number of scored rows, in bounded memory.

DuckDB sorts the rows on disk. In the order of their users, each batch holds whole users and whole requests, so that
`Evaluator` can measure it alone, and the batches' sums add up. The overall AUC takes a pass in the order of score.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from coldrank.events.batch import FACTS, Events
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank_training.data.database import Database, database
from coldrank_training.metrics import Evaluator

Figures = dict[str, Any]
Scores = dict[str, Array]  # by scorer, a value per row
_MEMORY, _BATCH_ROWS = "256MB", 250_000


class _Means:
    """Weighted means, by name, of values that come a batch at a time."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(2))

    def add(self, name: str, total: float | Array, weight: float) -> None:
        self._sums[name] += (total, weight)

    def means(self) -> Figures:
        return {name: float(total / weight) for name, (total, weight) in self._sums.items() if weight}


def row_figures(spec: Spec, scored: Iterable[tuple[Events, Scores]]) -> dict[int | None, dict[str, Figures]]:
    """By the key of a group, or None for all the rows, and then by scorer. What the rows do not allow is left out."""
    tables = (_flat(spec, *each) for each in scored)
    first = next(tables)
    scorers = [name.removeprefix("by_") for name in first.schema.names if name.startswith("by_")]
    means: dict[int | None, dict[str, _Means]] = defaultdict(lambda: defaultdict(_Means))
    with database(_MEMORY) as (db, _):
        db.from_arrow(first).limit(0).create("rows")
        for table in chain([first], tables):
            db.from_arrow(table).insert_into("rows")
        for table in _whole_units(db):
            for group, rows in [(None, table), *_groups(table)]:
                evaluator = Evaluator.of(_events(spec, rows), spec)
                for scorer in scorers:
                    _add(means[group][scorer], evaluator, rows[f"by_{scorer}"].to_numpy())
        found = {group: {scorer: each.means() for scorer, each in own.items()} for group, own in means.items()}
        for scorer in scorers:
            for by_group in {False, "group" in first.schema.names}:
                for group, auc in _aucs(db, f"by_{scorer}", "label", by_group).items():
                    found[group][scorer] = {"gauc": auc} | found[group][scorer] | {"auc": auc}
    return found


def _flat(spec: Spec, log: Events, scores: Scores) -> pa.Table:
    """The rows of one `unit` must be measured together: a user's, or else a request's."""
    alone = log["position"] if log.requests is None else log.requests
    users = log.columns[spec.data.user_id][:, 0] if spec.data.user_id else np.full(len(log), MISSING)
    facts = {name: log.table[name] for name in ("label", "view", "request", "group") if name in log.table.schema.names}
    scored = {f"by_{scorer}": each for scorer, each in scores.items()}
    return pa.table(facts | scored | {"user": users, "unit": np.where(users == MISSING, alone, users)})


def _events(spec: Spec, rows: pa.Table) -> Events:
    facts = rows.select([name for name in rows.schema.names if name in FACTS])
    return Events(facts, {spec.data.user_id or "": rows["user"].to_numpy()[:, None]})


def _whole_units(db: Database) -> Iterator[pa.Table]:
    reader = db.sql("FROM rows ORDER BY unit").to_arrow_reader(_BATCH_ROWS)
    waiting = reader.schema.empty_table()
    for batch in reader:
        table = pa.concat_tables([waiting, pa.table(batch)])
        units = table["unit"].to_numpy()
        whole = int(np.searchsorted(units, units[-1]))
        waiting = table[whole:]
        if whole:
            yield table[:whole]
    yield waiting


def _groups(table: pa.Table) -> Iterator[tuple[int | None, pa.Table]]:
    """The rows of each group, in their order."""
    if "group" in table.schema.names:
        table = table.sort_by("group")
        keys, starts, counts = np.unique(table["group"].to_numpy(), return_index=True, return_counts=True)
        yield from (
            (int(key), table.slice(start, count)) for key, start, count in zip(keys, starts, counts, strict=True)
        )


def _add(means: _Means, evaluator: Evaluator, scores: Array) -> None:
    aucs, rows = evaluator.per_user(scores)
    weights = evaluator.weights
    means.add("gauc", aucs @ rows, rows.sum())
    means.add("logloss", evaluator.losses(scores) @ weights, weights.sum())
    means.add("calibration", scores @ weights, evaluator.labels.sum())
    for name, each in evaluator.per_request(scores).items():
        means.add(name, each.sum(), len(each))


def _aucs(db: Database, score: str, label: str, by_group: bool) -> dict[int | None, float]:
    """Of all the rows, or of each group, wherever there are both classes. `score` and `label` are columns of `rows`."""
    counts = f"sum({label}::DOUBLE) AS positives, sum(1 - {label}::DOUBLE) AS negatives"
    ties = f"""SELECT {'"group", ' * by_group}{score}, {counts} FROM rows GROUP BY ALL ORDER BY {score}"""
    sums: dict[int | None, Array] = defaultdict(lambda: np.zeros(3))  # the pairs won, the positives, the negatives
    for batch in db.sql(ties).to_arrow_reader(_BATCH_ROWS):
        for group, rows in _groups(pa.table(batch)) if by_group else [(None, batch)]:
            positives, negatives = rows["positives"].to_numpy(), rows["negatives"].to_numpy()
            below = sums[group][2] + negatives.cumsum() - negatives / 2
            sums[group] += (positives @ below, positives.sum(), negatives.sum())
    return {group: float(won / (ones * zeros)) for group, (won, ones, zeros) in sums.items() if ones and zeros}
