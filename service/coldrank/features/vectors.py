"""What a model reads of vectors: the components of each, and the similarity of two. Both are a few numbers a row."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from coldrank.features.located import Located, pieces
from coldrank.features.table import Table
from coldrank.features.timed import Range
from coldrank.features.values import Array, Columns, with_width
from coldrank.kinds import Fitted
from coldrank.kinds.projection import Projection
from coldrank.spec import Side, Similarity, Spec

_MOST_SPREADS = 8  # that a similarity may lie from its mean
Tables = Callable[[Side], Sequence[Table]]  # those of the users or of the items, oldest first


def components_of(name: str) -> str:
    """The derived column that holds a vector's components."""
    return f"{name}:components"


def id_columns_of(spec: Spec) -> dict[str, str]:
    """For each vector that a table holds, the column of that table's ids."""
    of_users = {name: key for name in spec.vectors("user") if (key := spec.data.user_id)}
    return of_users | {name: key for name in spec.vectors("item") if (key := spec.data.item_id)}


class Components:
    """A vector feature. One of all zeros counts as missing."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted, self.length, self.width = fitted, fitted.width, Projection.count_in(fitted)

    @cached_property
    def _projection(self) -> Projection:
        return Projection(self._fitted)

    def values(self, located: Located) -> Array:
        """float32 [n, width], with NaN where there is no vector."""
        located, owners = located.distinct() if len(located) > 1 else (located, None)
        values = np.empty((len(located), self.width), np.float32)
        for piece in pieces(len(located), self.length):
            vectors = located.at(piece).read()
            values[piece] = np.where(vectors.any(axis=1, keepdims=True), self._projection(vectors), np.nan)
        return values if owners is None else values[owners]


class Likeness:
    """A `similarity`. Its values are the cosine, the cosine after the items' mean is taken from both vectors, and the
    dot product. A model reads those standardised, and then whether they are missing.

    The vectors of many models all point one way, and the second value sees past that.
    """

    columns, width = 3, 4

    def __init__(self, asking: str, item: str, fitted: Fitted, trained: Range | None) -> None:
        """`asking` is the user's or the context's vector, or a history of item ids. `fitted` is of the item's."""
        self.asking, self.item, self.length = asking, item, fitted.width
        self._mean = np.array(fitted.scale[: fitted.width], np.float32)
        self._trained = np.array([trained.low, trained.high, trained.mean, trained.spread]) if trained else None

    def values(self, asking: Located, per_row: int, items: Located) -> Array:
        """float32 [n, 3], with NaN where a side has no vector.

        `asking` has `per_row` vectors for each item, or that many for all of them. Their mean is compared.
        """
        sums = np.empty((len(items), 5), np.float32)  # i.q, i.m, i.i, q.m, q.q, for the item i, the query q, the mean m
        if len(asking) == per_row:
            [query] = asking.means(per_row)
            sums[:, :3] = items.products(np.stack([query, self._mean]))
            sums[:, 3:] = query @ self._mean, query @ query
        else:
            places = np.c_[asking.sources.reshape(-1, per_row), asking.rows.reshape(-1, per_row)]
            is_new = np.r_[True, (places[1:] != places[:-1]).any(axis=1)]  # the rows of a request share their query
            firsts, owners = np.flatnonzero(is_new), np.cumsum(is_new) - 1
            for piece in pieces(len(items), self.length):
                own, vectors = owners[piece], items.at(piece).read()
                tokens = firsts[own[0] : own[-1] + 1, None] * per_row + np.arange(per_row)
                queries = asking.at(tokens.ravel()).means(per_row)[own - own[0]]
                factors = [(vectors, queries), (vectors, self._mean), (vectors, vectors)]
                factors += [(queries, self._mean), (queries, queries)]
                sums[piece] = np.stack([np.vecdot(*pair) for pair in factors], axis=1)
        return self._from_sums(*sums.T.astype(np.float64))

    def _from_sums(self, iq: Array, im: Array, ii: Array, qm: Array, qq: Array) -> Array:
        mm = float(self._mean @ self._mean)
        norms = np.sqrt(ii * qq)
        norms[norms == 0] = np.nan
        floor = 1e-4 * mm + 1e-30  # nearer to the mean than this, a vector's direction from it is only rounding
        centred_norms = np.sqrt(np.maximum(ii - 2 * im + mm, floor) * np.maximum(qq - 2 * qm + mm, floor))
        values = np.stack([iq / norms, ((iq - im - qm + mm) / centred_norms).clip(-1, 1), iq], axis=1, dtype=np.float32)
        values[norms != norms] = np.nan
        return values

    @staticmethod
    def range_of(values: Array) -> Range:
        """From the values of some training rows."""
        values = values[values[:, 0] == values[:, 0]].astype(np.float64)
        values = values if len(values) else np.zeros((1, values.shape[1]))
        mean, spread = values.mean(0), np.maximum(values.std(0), 1e-3 * np.abs(values).mean(0) + 1e-30)
        low, high = mean - _MOST_SPREADS * spread, mean + _MOST_SPREADS * spread
        return Range(low=low.tolist(), high=high.tolist(), mean=mean.tolist(), spread=spread.tolist())

    @staticmethod
    def explained(values: Array) -> dict[str, float] | None:
        """One row's."""
        names = "cosine", "centred_cosine", "dot_product"
        return dict(zip(names, values.tolist(), strict=True)) if values[0] == values[0] else None

    def write(self, values: Array, target: Array) -> None:
        """`values` as a model reads them, into `target` [n, width]."""
        assert self._trained is not None, "the encoder has not been fitted"
        low, high, mean, spread = self._trained
        target[:, :-1] = np.where(values == values, (values.clip(low, high) - mean) / spread, 0)
        target[:, -1] = values[:, 0] != values[:, 0]


class VectorFeatures:
    """Those of a model's features that read vectors. They make derived columns, as counters do."""

    def __init__(
        self, spec: Spec, features: Iterable[str], fitted: Mapping[str, Fitted], ranges: Mapping[str, Range]
    ) -> None:
        self._widths = {name: each.width for name, each in fitted.items()}
        self.sides = {name: spec.side(name) for name in spec.vectors()}  # of every vector column
        self.ids = id_columns_of(spec)
        self.components, self.similarities, known = dict[str, Components](), dict[str, Likeness](), spec.all_features()
        for name in features:
            if name in self.sides:
                self.components[name] = Components(fitted[name])
            elif isinstance(feature := known[name], Similarity):
                asking, item = sorted(feature.similarity, key=lambda operand: self.sides.get(operand) == "item")
                self.similarities[name] = Likeness(asking, item, fitted[item], ranges.get(name))

    def __bool__(self) -> bool:
        return bool(self.components or self.similarities)

    def ids_of(self, names: Iterable[str]) -> tuple[str, ...]:
        """The id columns by which the vectors among these columns are looked up."""
        return tuple(self.ids[name] for name in names if name in self.ids)

    def located(self, name: str, columns: Columns, tables: Tables) -> Located:
        keys = columns[self.ids[name]][:, 0] if name in self.ids else None
        return Located.of(name, self._widths[name], columns[name], keys, tables(self.sides[name]))

    def values(self, side: Side, columns: Columns, tables: Tables, known: Collection[str] = ()) -> Columns:
        """A side's derived columns, but for those that are `known`. A row without a vector gets its table's."""
        found, located = Columns(), partial(self.located, columns=columns, tables=tables)
        for name, each in self.components.items():
            if self.sides[name] == side and components_of(name) not in known:
                found[components_of(name)] = each.values(located(name))
        for name, likeness in self.similarities.items() if side == "pair" else ():
            if name in known:
                continue
            if likeness.asking in self.sides:
                asking, per_row = located(likeness.asking), 1
            else:
                keys = with_width(columns[likeness.asking], per_row := self._widths[likeness.asking]).ravel()
                asking = Located.of(likeness.item, likeness.length, np.zeros((len(keys), 1)), keys, tables("item"))
            found[name] = likeness.values(asking, per_row, located(likeness.item))
        return found

    def blank(self, count: int) -> Columns:
        widths = {components_of(name): each.width for name, each in self.components.items()}
        widths |= dict.fromkeys(self.similarities, Likeness.columns)
        return {name: np.full((count, width), np.nan, np.float32) for name, width in widths.items()}
