"""From the values that a request gives, and those that the server holds, to a model's input tensors."""

from coldrank.bundle.bundle import Bundle
from coldrank.features.crosses import Entity
from coldrank.features.encoder import Tensors
from coldrank.features.store import FeatureStore
from coldrank.features.values import Array, Columns, missing_column
from coldrank.request import Given, Reader


class RequestEncoder:
    """Throughout, `rows` are the rows of the given users or items in the bundle's table, or -1.

    A `time` is in microseconds since 1970, and None stands for that of the newest event.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._encoder = bundle.snapshot.encoder
        inputs = self._encoder.inputs
        wanted = [*inputs["user"], *inputs["item"], *inputs["candidate"]]
        self.reader = Reader(bundle.spec, wanted, bundle.card.digits, self._encoder.bags.values())
        self._per_candidate = {*self._encoder.crosses.dense, *self._encoder.crosses.candidates.coded}
        counted = {operand for name in self._per_candidate for operand in self._encoder.operands[name]}
        self._counted_item_columns = [name for name in inputs["item"] if name in counted]

    def _raw(self, source: FeatureStore, entity: Entity, given: Given, rows: Array | None, names: list[str]) -> Columns:
        """A value in the request beats the table's."""
        lacking = [name for name in names if name not in given.columns or name in given.gaps]
        if not lacking:
            return given.columns
        return given.over(source.stored(entity, given.keys, rows, lacking, with_vectors=entity == "user"))

    def columns(
        self, source: FeatureStore, entity: Entity, given: Given, rows: Array | None = None, time: int | None = None
    ) -> Columns:
        """All that the encoder reads of one side: counters, timed features and the candidates' values included."""
        columns = source.with_aliases(self._raw(source, entity, given, rows, list(self._encoder.inputs[entity])))
        columns = columns | self.candidate(given) if entity == "item" else columns
        return columns | source.derived(entity, columns) | source.timed(entity, columns, time)

    def user(self, columns: Columns) -> Tensors:
        return self._encoder.encode_entity("user", columns, 1)

    def items(self, source: FeatureStore, given: Given, rows: Array | None = None) -> Tensors:
        return self._encoder.encode_entity("item", self.columns(source, "item", given, rows), len(given.keys))

    def pair(
        self, source: FeatureStore, user: Columns, items: Given, rows: Array | None = None, time: int | None = None
    ) -> Tensors | None:
        """The dense values and the codes of each candidate, if the model has any."""
        if not self._per_candidate:
            return None
        both = user | self._raw(source, "item", items, rows, self._counted_item_columns) | self.candidate(items)
        return self._encoder.crosses.values(both | self._pair_columns(source, both, time))

    def candidate(self, items: Given) -> Columns:
        """The candidates' own values. A column that the request left out is missing."""
        return {
            name: items.candidate[name] if name in items.candidate else missing_column(column, len(items.keys))
            for name, column in self._encoder.inputs["candidate"].items()
        }

    def _pair_columns(self, source: FeatureStore, both: Columns, time: int | None) -> Columns:
        return source.derived("pair", both) | source.timed("pair", both, time)

    def everything(self, source: FeatureStore, user: Columns, items: Given, time: int | None) -> Columns:
        """All the columns that the three stages are encoded from: the user's one row, and a row per item."""
        if not len(items.keys):
            return user
        both = user | self.columns(source, "item", items, time=time)
        return both | self._pair_columns(source, both, time)
