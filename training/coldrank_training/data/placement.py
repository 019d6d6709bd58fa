"""Where a column belongs: with the user, the item, the context or the candidate, or nowhere."""

from dataclasses import dataclass

import numpy as np

from coldrank.features.values import Array, key_of
from coldrank.spec import Data, Section
from coldrank_training.auc import Auc
from coldrank_training.data import rankers_columns
from coldrank_training.data.kinds import CODES
from coldrank_training.data.profile import Profile, Profiled

_ENOUGH_ROWS = 20
_CASES = (str.lower, str.upper, str.title)
_FLAGS = [0, 1, *(key_of(spelt(word)) for word in ("yes", "no", "y", "n", "t", "f") for spelt in _CASES)]
_KEEP = "if it is known before ranking, --context keeps it, or in a log with labels --candidate"


@dataclass(frozen=True)
class Aside:
    reason: str


_MEASUREMENT = Aside(f"a per-event measurement, which may be an outcome; {_KEEP}")
_RANKERS_SCORE = Aside(
    "looks like your ranker's score, which comes after pre-ranking; --teacher-column learns from it, "
    "and --candidate keeps it if it comes from retrieval"
)


def useless(column: Profiled) -> Aside | None:
    """Why a model could learn nothing from the column, if so."""
    present = int(column.present.sum())
    if not present:
        return Aside("empty")
    if len(column.counts) == 1:
        return Aside("constant")
    if present < _ENOUGH_ROWS or column.distinct < 0.95 * present:
        return None
    if column.kind.is_category or (column.kind.is_amount and _is_serial(column)):
        return Aside("a row id or a name: nearly every row has a value of its own")
    return None


def is_flag(column: Profiled) -> bool:
    """Whether the column says no more than yes or no."""
    return not column.kind.is_list and bool(np.isin(column.values[column.present, 0], _FLAGS).all())


def _is_serial(column: Profiled) -> bool:
    values = column.values[column.present, 0]
    whole = (values == np.round(values)).all()
    packed = np.ptp(values) < 1.25 * len(values)
    return bool(whole and (packed or (np.diff(values) > 0).all() or np.abs(values).max() > 2**53))


class Placer:
    """Places the columns that only the log has."""

    def __init__(self, log: Profile, data: Data) -> None:
        assert log.labels is not None
        self._labels, self._has_label, self._requests = log.labels, bool(data.label), log.requests
        self._by_time = None if log.times is None else np.argsort(log.times, kind="stable")
        keys: tuple[tuple[Section, str | None], ...] = (("item", data.item_id), ("user", data.user_id))
        self._ids = {section: log.ids[key] for section, key in keys if key}
        self._pairs = {section: self._same_id_pairs(section) for section in self._ids}
        self._in_one_request = (
            self._guessed_requests(log.times) if log.requests is None else self._given_requests(log.requests)
        )
        self._has_requests = len(self._in_one_request[0]) >= 5 * _ENOUGH_ROWS
        self._columns, self._label_names = log.columns, data.labels

    def place(self, column: Profiled) -> Section | Aside:
        for section, key in self._ids.items():
            if self._is_constant(column, *self._pairs[section]):
                column.settle(np.unique(key.codes, return_index=True)[1])
                is_context = section == "user" and self._changes_for_some_users(column)
                return self._leak(column.present.astype(np.int64), strong=0.75) or (
                    "context" if is_context else section
                )
        column.settle(slice(None))
        return useless(column) or self._from_ranking(column) or self._doubt(column) or "context"

    def position(self, columns: list[Profiled]) -> Profiled | None:
        """The one that most likely holds the slot of each row. An item's own rank, such as by sales, is none."""
        own = [each for each in columns if not any(self._is_constant(each, *pairs) for pairs in self._pairs.values())]
        changing = own if self._has_requests else [each for each in own if not self._lasts(each)]
        return rankers_columns.position_among(changing, self._labels, self._in_one_request) if self._has_label else None

    def _from_ranking(self, column: Profiled) -> Section | Aside | None:
        """The place of a column that the retrieval stage or the ranker seems to have written."""
        if not self._has_label or "item" not in self._ids or column.is_time or column.kind.is_vector:
            return None
        if not (self._varies_in_a_request(column) if self._has_requests else not self._lasts(column)):
            return None
        is_score = rankers_columns.looks_like_a_score(column, by_values_alone=self._has_requests)
        is_retrievals = rankers_columns.is_named_for_retrieval(column)
        if is_score and not is_retrievals and rankers_columns.is_the_rankers_score(column, self._labels):
            return _RANKERS_SCORE
        if not (is_score or is_retrievals):
            return None
        if rankers_columns.is_named_for_an_outcome(column, self._label_names):
            return Aside(f"changes from item to item, and is named like an outcome; {_KEEP}")
        codes = _ranges(column) if column.kind.is_amount else column.codes
        return self._leak(codes, strong=0.9 if is_retrievals else 0.8) or "candidate"

    def _same_id_pairs(self, section: Section) -> tuple[Array, Array]:
        """Pairs of rows with the same id. Repeats of a user and item, or of a user in a request, prove nothing."""
        key = self._ids[section]
        order = np.argsort(key.codes, kind="stable")
        first, second = order[:-1], order[1:]
        keep = (key.codes[first] == key.codes[second]) & key.present[first]
        for other in self._ids.values():
            if other is not key:
                keep &= (other.codes[first] != other.codes[second]) | ~other.present[first]
        if section == "user" and self._requests is not None:
            keep &= self._requests[first] != self._requests[second]
        return first[keep], second[keep]

    def _changes_for_some_users(self, column: Profiled) -> bool:
        """Whether a value that is nearly the user's own differs between their requests, as a device does."""
        if self._requests is None or column.is_time or self._varies_in_a_request(column):
            return False
        first, second = self._pairs["user"]
        differs = (column.codes[first] != column.codes[second]) & column.present[first] & column.present[second]
        users = self._ids["user"].codes[first]
        return len(np.unique(users[differs])) >= max(2, 0.002 * len(np.unique(users)))

    def _given_requests(self, requests: Array) -> tuple[Array, Array]:
        """Pairs of rows with one request id and different items."""
        rows = np.arange(len(requests))
        if item := self._ids.get("item"):
            rows = np.unique(np.c_[requests, item.codes], axis=0, return_index=True)[1]
        first, second = _alike(requests[rows])
        return rows[first], rows[second]

    def _guessed_requests(self, times: Array | None) -> tuple[Array, Array]:
        """Pairs of rows with one user, one time and different items, or none if such rows are no requests.

        They are none if the clock counts minutes, hours or days, or if users would share times as often by accident.
        """
        user, none = self._ids.get("user"), (np.empty(0, np.int64), np.empty(0, np.int64))
        if not user or times is None or not (times % 60_000_000).any():
            return none
        rows = np.flatnonzero(user.present)
        if item := self._ids.get("item"):  # a row that was logged twice agrees with itself, which proves nothing
            rows = rows[np.unique(np.c_[user.codes, item.codes, times][rows], axis=0, return_index=True)[1]]
        first, second = _alike(user.codes[rows], times[rows])
        accidents, _ = _alike(np.random.default_rng(0).permutation(user.codes[rows]), times[rows])
        is_coarse = len(np.unique(times)) < min(1000, len(times) / 100)
        return none if is_coarse or len(first) < 3 * len(accidents) else (rows[first], rows[second])

    def _varies_in_a_request(self, column: Profiled) -> bool:
        """True context is the same for all of a request, but for slips of logging. Its items' outcomes often agree."""
        differ, by_chance = _disagreements(column, *self._in_one_request)
        return differ >= max(20, 0.2 * by_chance)

    def _measurement_behind(self, column: Profiled) -> str | None:
        """A per-event measurement whose order the column follows, as its buckets would."""
        for other in self._columns.values():
            if other is not column and other.kind.is_amount and other.distinct > 3 * column.distinct:
                changes = np.count_nonzero(np.diff(column.codes[np.argsort(other.values[:, 0])]))
                if changes <= column.distinct and self.place(other) == _MEASUREMENT:
                    return other.name
        return None

    @staticmethod
    def _is_constant(column: Profiled, first: Array, second: Array) -> bool:
        """Rows of one id must disagree far less than any two rows would, which a flag that is mostly 0 does not."""
        differ, by_chance = _disagreements(column, first, second)
        return by_chance >= 10 and differ <= 0.02 * by_chance

    def _doubt(self, column: Profiled) -> Aside | None:
        """Why a column that changes from event to event may be no context."""
        if column.is_time:
            return Aside("a point in time, which later events never share")
        if self._by_time is not None and column.present.sum() >= 5 * _ENOUGH_ROWS:
            in_order = column.codes[self._by_time][column.present[self._by_time]]
            follows_time = self._follows(in_order)
            early, late = in_order[: len(in_order) // 2], in_order[-len(in_order) // 4 :]
            if (follows_time or column.kind.is_category) and np.isin(late, early).mean() < 0.1:
                return Aside("its values do not recur in later events, like a date or a session id")
            if follows_time:
                return self._leak(column.codes, strong=0.85)
        values = column.values[column.present, 0]
        if self._requests is not None and self._is_constant(column, *self._in_one_request):
            if column.kind.is_amount:  # without a label, nothing tells it from the total of an order
                return self._leak(_ranges(column), strong=0.8) if self._has_label else _MEASUREMENT
            return self._leak(column.codes, strong=0.75)
        if is_flag(column):
            return Aside(f"a per-event flag, which may be an outcome; {_KEEP}")
        if not column.kind.is_list and (values == 0).mean() > 0.9:
            return Aside(f"nearly always 0, like a rare outcome; {_KEEP}")
        if column.kind.is_amount and self._ids:
            return _MEASUREMENT
        if column.kind.is_amount:
            return self._leak(_ranges(column), strong=0.8)
        if "item" in self._ids and self._varies_in_a_request(column):  # without an id, it may be the item's
            return Aside(f"differs between items that were shown together, like an outcome; {_KEEP}")
        if source := self._measurement_behind(column):
            return Aside(f"cuts the measurement {source!r} into ranges, and that may be an outcome; {_KEEP}")
        if not self._has_label and not self._lasts(column):
            return Aside(f"changes from one event to the next, like a quantity or a kind of action; {_KEEP}")
        if column.guess != CODES:
            return self._leak(column.codes, strong=0.85)
        above_zero = self._labels[column.values[:, 0] > 0]
        if (values == 0).mean() > 0.5 and len(above_zero) and 1 - above_zero.mean() < 0.6 * (1 - self._labels.mean()):
            return Aside(f"mostly 0, and else mostly on clicks, like an outcome; {_KEEP}")
        return self._leak(column.codes, strong=0.75)

    def _lasts(self, column: Profiled) -> bool:
        """Whether a user's successive events mostly agree, as they do in a device. It needs no label."""
        if not (user := self._ids.get("user")):
            return False
        order = np.arange(len(user.codes)) if self._by_time is None else self._by_time
        order = order[user.present[order]]
        first, second = _alike(user.codes[order])
        differ, by_chance = _disagreements(column, order[first], order[second])
        return differ <= 0.4 * by_chance

    @staticmethod
    def _follows(in_order: Array) -> bool:
        """Whether the time all but fixes the value, as it does the hour: neighbouring events then agree."""
        by_chance = 1 - ((np.bincount(in_order) / len(in_order)) ** 2).sum()
        return bool((np.diff(in_order) != 0).mean() <= 0.1 * by_chance)

    def _leak(self, codes: Array, strong: float) -> Aside | None:
        """Whether the value tells the label better than anything known before the event could."""
        labels, base = self._labels, self._labels.mean()
        views, clicks = np.bincount(codes), np.bincount(codes, labels)
        sure = (clicks >= 0.9 * views + 0.1 * base * views) & (base**clicks < 1e-4 / len(views))
        rare = len(codes) - views.max()
        if views[sure].sum() > 0.5 * min(rare, labels.sum()) or _held_out_auc(codes, labels) > strong:
            return Aside(f"all but gives the label away, like an outcome; {_KEEP}")
        return None


def _ranges(column: Profiled) -> Array:
    """An amount as one of 20 ranges, or as missing."""
    edges = np.unique(np.quantile(column.values[column.present, 0], np.linspace(0, 1, 21)))
    return np.asarray(np.searchsorted(edges, column.values[:, 0], side="right") + ~column.present)


def _alike(*keys: Array) -> tuple[Array, Array]:
    """Pairs of rows that agree in all the keys: each row, and the next such row."""
    order = np.lexsort(keys[::-1])
    first, second = order[:-1], order[1:]
    keep = np.logical_and.reduce([key[first] == key[second] for key in keys])
    return first[keep], second[keep]


def _disagreements(column: Profiled, first: Array, second: Array) -> tuple[int, float]:
    """How many of the pairs of rows differ in the column, and how many would by chance."""
    both = column.present[first] & column.present[second]
    first, second = column.codes[first[both]], column.codes[second[both]]
    shares = np.bincount(first) / max(len(first), 1)
    return int((first != second).sum()), float(len(first) * (1 - (shares**2).sum()))


def _held_out_auc(codes: Array, labels: Array) -> float:
    """The AUC on odd rows of each code's click rate on even rows, less a margin for chance."""
    size = codes.max() + 1
    rates = (np.bincount(codes[::2], labels[::2], size) + labels.mean()) / (np.bincount(codes[::2], minlength=size) + 1)
    held_out = labels[1::2]
    rarer = min(held_out.sum(), len(held_out) - held_out.sum())
    return Auc(held_out, rates[codes[1::2]]).overall() - 0.5 / float(np.sqrt(rarer)) if rarer else 0.5
