"""Guessing what each label after the first is: binary or a number, and which earlier label it follows."""

from coldrank.errors import DataError
from coldrank.features.values import Array
from coldrank.spec import Data, Objective
from coldrank_training.data.reading import SheetReader
from coldrank_training.data.sheet import Sheet

_COINCIDENCE = 0.01  # the most chance that a label lies within another's rows by accident


def guess_objectives(sheet: Sheet, reader: SheetReader, data: Data, rows: Array, clicks: Array) -> dict[str, Objective]:
    """Those that are not the default. The kind is judged on every row, and the rest on `rows`, which have `clicks`."""
    found, binary = {}, {data.label: clicks > 0}
    for name in data.labels[1:]:
        sheet.require(name)
        objective = Objective(kind="binary" if _is_binary(sheet, reader, data, name) else "number")
        is_set = reader.outcome(data.model_copy(update={"objectives": {name: objective}}), name, rows)[:, 0] != 0
        around = [
            other for other, each in binary.items() if each[is_set].all() and each.mean() ** is_set.sum() < _COINCIDENCE
        ]
        nearest = min(around, key=lambda other: binary[other].sum(), default=None)
        found[name] = Objective(kind=objective.kind, after=nearest)
        if objective.kind == "binary":
            binary[name] = is_set
    return {name: objective for name, objective in found.items() if objective != Objective()}


def _is_binary(sheet: Sheet, reader: SheetReader, data: Data, name: str) -> bool:
    try:
        for rows in sheet.batches():
            reader.outcome(data, name, rows)
    except DataError:
        return False
    return True
