"""All the files of a source as one sheet, for `init` to look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from coldrank.spec import Format
from coldrank_training.data import cells
from coldrank_training.data.database import Database, database, fits
from coldrank_training.data.files import Source
from coldrank_training.data.sheet import Sheet, folded


@contextmanager
def one_sheet(source: Source) -> Iterator[tuple[Sheet, list[Format]]]:
    """The sheet, and each file's format. Columns are joined by name, and one whose type varies becomes text."""
    if len(source.files()) == 1:
        for sheet in source.sheets():
            if sheet.rows:  # else the source refuses it
                yield sheet, [sheet.format]
        return
    names, types, formats, starts, rows = list[str](), list[str](), [], {}, 0
    with database() as (db, _):
        db.sql("CREATE TABLE sheet (placeholder BOOLEAN)")
        for sheet in source.sheets():
            places, (own_types, reader) = list[int](), sheet.stream()
            for name, kind in zip(sheet.names, own_types, strict=True):
                alike = [at for at, other in enumerate(names) if folded(other) == folded(name) and at not in places]
                places.append(at := min(alike, key=lambda at: names[at] != name, default=len(names)))
                if at == len(names):
                    db.sql(f"ALTER TABLE sheet ADD COLUMN c{at} {kind}")
                    names, types = [*names, name], [*types, kind]
                elif types[at] not in (kind, "VARCHAR"):
                    db.sql(f"ALTER TABLE sheet ALTER c{at} TYPE VARCHAR")
                    types[at] = "VARCHAR"
            db.register("file", reader)
            db.sql(f"INSERT INTO sheet ({', '.join(f'c{at}' for at in places)}) FROM file")
            formats.append(sheet.format)
            starts[rows], rows = sheet.file, rows + sheet.rows
        bounds = list(pairwise([*starts, rows]))
        mixed = {name for at, name in enumerate(names) if types[at] == "VARCHAR" and _unify_marks(db, f"c{at}", bounds)}
        whole = Sheet(Path(str(source)), db, names, source.csv, formats[0])
        whole.starts, whole.mixed_marks = starts, mixed
        yield whole, formats


def _unify_marks(db: Database, cell: str, files: list[tuple[int, int]]) -> bool:
    """If some files write a column's numbers with a decimal comma and others with a point, give them all a point."""

    def all_fit(mark: str, start: int, stop: int) -> bool:
        odd = f"NOT {fits(f'trim({cell})', cells.number_pattern(mark) + '|')} AND NOT {cells.says_none(cell)}"
        return not db.sql(f"FROM sheet WHERE rowid >= {start} AND rowid < {stop} AND {odd} LIMIT 1").fetchall()

    whole = 0, files[-1][1]
    if all_fit(".", *whole) or all_fit(",", *whole):
        return False
    with_commas = [rows for rows in files if not all_fit(".", *rows)]
    if not all(all_fit(",", *rows) for rows in with_commas):
        return False
    for start, stop in with_commas:
        db.sql(f"UPDATE sheet SET {cell} = translate({cell}, ',.', '.') WHERE rowid >= {start} AND rowid < {stop}")
    return True
