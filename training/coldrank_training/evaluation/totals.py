"""The exact figures of any number of scored rows, in bounded memory.

DuckDB sorts the rows on disk. In the order of their users, each batch holds whole users and whole requests, so that
`Evaluator` can measure it alone, and the batches' sums add up. The overall AUC takes a pass in the order of score.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from coldrank.events.batch import FACTS, Events
from coldrank.features.values import MISSING, Array
from coldrank.spec import Spec
from coldrank_training.auc import Auc
from coldrank_training.data.database import Database, database
from coldrank_training.metrics import Evaluator

Scores = dict[str, Array]  # by scorer: [n] for the main label alone, or [n, labels]
_MEMORY, _BATCH_ROWS = "256MB", 250_000
_KEPT_FACTS = ("label", "view", "request", "teacher", "group", "position")


class Subject(NamedTuple):
    """What some figures are about."""

    group: int | None  # its key, or None for all the rows
    scorer: str
    label: int  # its place among the spec's


@dataclass(frozen=True)
class _Prediction:
    """One scorer's scores for one label, and the columns of the table `rows` that it is measured with."""

    scorer: str
    label: int

    @property
    def column(self) -> str:
        return f"{self.scorer}_{self.label}"

    @property
    def truth(self) -> str:
        return f"truth_{self.label}"

    @property
    def weight(self) -> str:
        return f"weight_{self.label}"


def row_figures(spec: Spec, scored: Iterable[tuple[Events, Scores]]) -> dict[Subject, dict[str, float]]:
    """Under the names that `Quality` and `LabelQuality` have for them. What the rows do not allow is left out."""
    sums: dict[Subject, dict[str, Array]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    with database(_MEMORY) as (db, _):
        predictions, lowest = _store(db, spec, scored)
        for table in _whole_units(db):
            for group, rows in [(None, table), *_groups(table)]:
                main = Evaluator.of(_events(spec, rows), spec)
                labels = [main, *main.further.values()]
                for each in predictions:
                    own = sums[Subject(group, each.scorer, each.label)]
                    evaluator = replace(labels[each.label], lowest=lowest.get(each.label))
                    for name, pair in _sums(evaluator, rows[each.column].to_numpy()):
                        own[name] += pair
        found = {subject: _means(own) for subject, own in sums.items()}
        for each in predictions:
            for by_group in {False, "group" in db.table("rows").columns}:
                for group, auc in _aucs(db, each, lowest.get(each.label), by_group).items():
                    figures = found[Subject(group, each.scorer, each.label)]
                    figures |= {"auc": auc, "gauc": figures.get("gauc", auc)}
    return found


def _store(
    db: Database, spec: Spec, scored: Iterable[tuple[Events, Scores]]
) -> tuple[list[_Prediction], dict[int, float]]:
    """Fills the table `rows`. Returns what it has scores for, and by numeric label its `lowest` in the whole log.

    The rows of one `unit` must be measured together: a user's, or else a request's.
    """
    lowest, predictions = dict[int, float](), list[_Prediction]()
    for log, scores in scored:
        users = log.columns[spec.data.user_id][:, 0] if spec.data.user_id else np.full(len(log), MISSING)
        alone = log["position"] if log.requests is None else log.requests
        columns = {name: log[name] for name in _KEPT_FACTS if name in log.table.column_names}
        columns |= {"user": users, "unit": np.where(users == MISSING, alone, users)}
        is_first, predictions, main = not predictions, [], Evaluator.of(log, spec)
        for scorer, own in scores.items():
            for label, (evaluator, column) in enumerate(main.by_label(own)):
                predictions.append(each := _Prediction(scorer, label))
                columns |= {each.column: column, each.truth: evaluator.labels, each.weight: evaluator.order_weights}
                if evaluator.lowest is not None:
                    lowest[label] = min(evaluator.lowest, lowest.get(label, 0))
        rows = db.from_arrow(pa.table(columns))
        rows.create("rows") if is_first else rows.insert_into("rows")
    return predictions, lowest


def _events(spec: Spec, rows: pa.Table) -> Events:
    names = {spec.data.user_id or "": "user"} | {name: f"truth_{at}" for at, name in enumerate(spec.data.labels)}
    facts = rows.select([name for name in rows.column_names if name in FACTS])
    return Events(facts, {name: rows[column].to_numpy()[:, None] for name, column in names.items()})


def _whole_units(db: Database) -> Iterator[pa.Table]:
    reader = db.sql("FROM rows ORDER BY unit, position").to_arrow_reader(_BATCH_ROWS)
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
    if "group" in table.column_names:
        table = table.sort_by("group")
        keys, starts, counts = np.unique(table["group"].to_numpy(), return_index=True, return_counts=True)
        for key, start, count in zip(keys.tolist(), starts, counts, strict=True):
            yield key, table.slice(start, count)


def _sums(evaluator: Evaluator, scores: Array) -> Iterator[tuple[str, tuple[float, float]]]:
    """Each figure's numerator and denominator."""
    weights, (aucs, rows) = evaluator.weights, evaluator.per_user(scores)
    total = (evaluator.labels * weights).sum()
    yield "gauc", ((aucs * rows).sum(), rows.sum())
    yield "rmse" if evaluator.is_number else "logloss", ((evaluator.losses(scores) * weights).sum(), weights.sum())
    yield "calibration", ((scores * weights).sum(), total)
    yield "mean", (total, weights.sum())
    for name, each in (evaluator.per_request(scores) | {"ranker_recall": evaluator.ranker_recalls(scores)}).items():
        yield name, (each.sum(), len(each))


def _means(sums: dict[str, Array]) -> dict[str, float]:
    means = {name: float(total / weight) for name, (total, weight) in sums.items() if weight}
    return means | ({"rmse": means["rmse"] ** 0.5} if "rmse" in means else {})


def _aucs(db: Database, prediction: _Prediction, lowest: float | None, by_group: bool) -> dict[int | None, float]:
    """Of all the rows, or of each group, wherever there are both classes. The rows of one score count as one row."""
    score, truth, weight = prediction.column, prediction.truth, prediction.weight
    ties = f"""
        SELECT {'"group"' if by_group else 0} AS key, {score} AS score,
            sum({weight} * {truth}) / sum({weight}) AS label, sum({weight}) AS weight
        FROM rows WHERE {weight} > 0 GROUP BY key, score ORDER BY score"""
    sums: dict[int | None, Array] = defaultdict(lambda: np.zeros(3))  # the pairs won, the positives, the negatives
    for batch in db.sql(ties).to_arrow_reader(_BATCH_ROWS):
        keys, scores, labels, weights = (column.to_numpy() for column in batch.columns)
        pairs = Auc(labels, scores, keys, lowest).pairs(weights)
        for key, won, positives, negatives in zip(np.unique(keys).tolist(), *pairs, strict=True):
            own = sums[key if by_group else None]
            own += (won + positives * own[2], positives, negatives)  # the earlier batches' negatives score lower
    return {group: float(won / (ones * zeros)) for group, (won, ones, zeros) in sums.items() if ones and zeros}
