"""A share of the catalog, for a process that does not hold all of it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coldrank.bundle.folder import Folder
from coldrank.features.hashing import mix, salt
from coldrank.features.values import Array

TERMS = "catalog/"  # the files of a bundle that have a row of item terms per item
_BLOCK = 1 << 20  # bytes


@dataclass(frozen=True)
class Shard:
    """One of `count` even shares: a range of the bundle's rows and, of the items added since, some by their key."""

    number: int = 0
    count: int = 1
    has_terms: bool = True  # false where other processes do the scoring

    def rows(self, items: int) -> range:
        """Its own, in a bundle of so many items."""
        return range(items * self.number // self.count, items * (self.number + 1) // self.count)

    def term_rows(self, items: int) -> range:
        return self.rows(items) if self.has_terms else range(0)

    def holds(self, keys: Array, rows: Array, items: int) -> Array:
        """bool [n]. `rows` are those of the keys in the bundle, or -1."""
        if self.count == 1:
            return np.ones(len(keys), bool)
        own = self.rows(items)
        by_key = mix(keys, salt("shard")) % self.count == self.number
        return np.where(rows < 0, by_key, (own.start <= rows) & (rows < own.stop))

    @property
    def tag(self) -> str:
        """What tells its private copy of a bundle from the others."""
        return "" if self == WHOLE else f"+{self.number}of{self.count}" if self.has_terms else "+none"

    def cuts(self, name: str) -> bool:
        """Whether it has only a part of this file of a bundle."""
        return self != WHOLE and name.startswith(TERMS)

    def size_of(self, source: Folder, name: str) -> int:
        """In bytes, about."""
        size = source.file(name).stat().st_size
        return size * self.has_terms // self.count if self.cuts(name) else size

    def copy_terms(self, source: Folder, name: str, target: Path) -> None:
        """Write its rows of one file as an array of their own. The checksum covers the whole file, so all is read.

        The rows are not taken from the mapping, which would end the process if the source were cut short meanwhile.
        """
        table, file = source.array(name.removesuffix(".npy")), source.file(name)
        rows, row_bytes = self.term_rows(len(table)), table[:1].nbytes
        header = np.lib.format.header_data_from_array_1_0(table) | {"shape": (len(rows), *table.shape[1:])}
        with file.open("rb") as reader, target.open("wb") as writer:
            np.lib.format.write_array_header_1_0(writer, header)
            reader.seek(file.stat().st_size - table.nbytes + rows.start * row_bytes)
            for left in range(len(rows) * row_bytes, 0, -_BLOCK):
                writer.write(reader.read(min(left, _BLOCK)))
        if self.has_terms:
            source.verify(name, file)


WHOLE, WITHOUT_TERMS = Shard(), Shard(has_terms=False)
