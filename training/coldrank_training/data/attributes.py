"""Reading what a bundle keeps of the items beside the model's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from coldrank.bundle.attributes import Attributes
from coldrank.errors import DataError
from coldrank.features.index import KeyIndex
from coldrank.features.values import MAX_TEXT, Array, Columns, missing_column, stack, to_column, with_width
from coldrank.spec import Column, Spec
from coldrank_training.data import cells
from coldrank_training.data.files import Source
from coldrank_training.data.kinds import CATEGORY, by_spelling
from coldrank_training.data.reading import SheetReader
from coldrank_training.data.sheet import Sheet, folded
from coldrank_training.data.time_columns import looks_like_times

_TIME = Column(kind="time")


def read_attributes(spec: Spec, root: Path, ids: Sequence[int | str]) -> tuple[Attributes, list[str]]:
    """For the items with these ids: the columns of their table that are no feature, and notes for the user.

    No model reads these columns, so one that cannot be read is left out, and never stops the training.
    """
    table, item_id = Source.of(spec.data, root, "items"), spec.data.item_id
    source = table or Source.of(spec.data, root, "train")
    if not item_id or not source:
        return Attributes(), []
    are_text = _is_typed_text(source.files()[0], item_id)
    attributes = Attributes.of_ids(ids, are_text=are_text, exact_accents=spec.data.exact_accents)
    kinds, columns, problems = dict[str, Column](), Columns(), dict[str, str]()
    for sheet in table.sheets() if table else ():
        names = [name for name in _other_columns(sheet, spec) if name not in problems]
        rows = _rows(sheet, item_id, attributes.table.index) if names else np.empty(0, np.int32)
        for name in names:
            try:
                kinds[name], values = _first_reading(sheet, name, [kinds[name]] if name in kinds else None)
            except DataError as error:
                problems[name] = f"`where` cannot read the column {name!r}. {error}"
                continue
            whole = columns.get(name, missing_column(kinds[name], len(ids)))
            columns[name] = whole = with_width(whole, max(whole.shape[1], values.shape[1]))
            whole[rows] = with_width(values, whole.shape[1])
    kinds = {name: kind for name, kind in kinds.items() if name not in problems}
    return attributes.with_columns(kinds, {name: columns[name] for name in kinds}), list(problems.values())


def _is_typed_text(file: Path, name: str) -> bool:
    """Only Parquet says that a column of nothing but digits is text."""
    with suppress(pa.ArrowException, OSError):
        for field in pq.read_schema(file):
            if folded(field.name) == folded(name):
                return "string" in str(field.type)
    return False


def _other_columns(sheet: Sheet, spec: Spec) -> Iterator[str]:
    """Each is spelt as in `data.ignore`, if it is there. Nested values and vectors are nothing to filter by."""
    features, ignored = set(map(folded, spec.columns("item"))), {folded(name): name for name in spec.data.ignore}
    for own in sheet.names:
        name = own if own in spec.data.ignore else ignored.get(folded(own), own)
        if folded(name) not in features and len(sheet.matches(name)) == 1:
            is_vector = sheet.type_of(name).startswith(("FLOAT[", "DOUBLE["))
            if not is_vector and not cells.is_nested(sheet, name) and sheet.type_of(name) != "BLOB":
                yield name


def _rows(sheet: Sheet, item_id: str, items: KeyIndex) -> Array:
    return items.find(_column(sheet, item_id, CATEGORY)[:, 0])


def _column(sheet: Sheet, name: str, column: Column) -> Array:
    reader = SheetReader(sheet, {name: column})
    return stack([reader.read(rows)[1][name] for rows in sheet.batches()])


def _first_reading(sheet: Sheet, name: str, kinds: list[Column] | None) -> tuple[Column, Array]:
    """The column as the first of these kinds that fits it. By default, those that its values look like."""
    if kinds is None:
        kinds = [_TIME if looks_like_times(sheet, name) else by_spelling(sheet, name).column, CATEGORY]
    for kind in kinds[:-1]:
        with suppress(DataError):
            return kind, _column(sheet, name, kind)
    if kinds[-1] == CATEGORY and sheet.ask(f"max(length({sheet.text(name)})) > {MAX_TEXT}")[0]:
        beginnings = (sheet.fetch(f"left({sheet.text(name)}, {MAX_TEXT})", rows) for rows in sheet.batches())
        return CATEGORY, stack([to_column(each, CATEGORY) for each in beginnings])
    return kinds[-1], _column(sheet, name, kinds[-1])
