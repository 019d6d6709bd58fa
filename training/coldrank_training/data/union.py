"""All the files of a source as one sheet, for `init` to look at."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coldrank.spec import Format
from coldrank_training.data.database import database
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
        whole = Sheet(Path(str(source)), db, names, source.csv, formats[0])
        whole.starts = starts
        yield whole, formats
