"""Guessing where a text file's table starts, and what sets its fields apart."""

import csv
from contextlib import suppress
from itertools import product

from coldrank.spec import Csv, Format
from coldrank_training.data.sheet import folded

TOP_LINES = 100
_DELIMITERS = ("\t", ";", ",", "::", "|")
_STAND_IN = "\x1f"  # for the delimiter, since Python's reader takes only one character


def guess_layout(top: list[str], settings: Csv, stated: Format, key: str | None) -> Format:
    """`stated` with a delimiter and a `skip`, from a file's `top` lines. A header is the first line to name `key`."""
    given = stated.delimiter or settings.delimiter
    delimiters = (given,) if given else _DELIMITERS
    starts = [at for at, line in enumerate(top) if line.strip()] if stated.skip is None else [stated.skip]
    for start, delimiter in product(starts, delimiters) if key else ():
        names, _ = first_record(top[start:], delimiter, settings.quote)
        if folded(key or "") in map(folded, names) and (len(names) > 1 or delimiter == delimiters[-1]):
            return stated.model_copy(update={"delimiter": delimiter, "skip": start})

    def fitness(delimiter: str) -> tuple[bool, int, int]:
        """Whether it splits the first row, how many rows it splits alike, and into how many fields."""
        widths = [len(first_record(top[start:], delimiter, settings.quote)[0]) for start in starts]
        return widths[0] > 1, widths.count(widths[0]), widths[0]

    return stated.model_copy(update={"delimiter": max(delimiters, key=fitness), "skip": starts[0]})


def first_record(lines: list[str], delimiter: str, quote: str) -> tuple[list[str], int]:
    """The fields of the first row, and the number of lines that they take."""
    marked = (line.replace(delimiter, _STAND_IN) for line in lines)
    reader = csv.reader(marked, delimiter=_STAND_IN, quotechar=quote or None, skipinitialspace=True)
    with suppress(csv.Error):
        return [field.replace(_STAND_IN, delimiter).strip() for field in next(reader, [""])] or [""], reader.line_num
    return [""], 1
