"""Turning a feed of positives into requests, each with negatives that are drawn as in training."""

import numpy as np

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.events.batch import Events
from coldrank.features.related import Recents
from coldrank.features.stamps import SECOND
from coldrank.features.values import MISSING, Array
from coldrank_training.examples.negatives import TRAINING, Draws, Sampler, Window, users_of

_HELD_OUT = Draws(positives=100, own=50, popular=100, even=30)
_MOST_LEARNED, _MOST_HELD_OUT = 10_000, 400  # requests of one round
_WINDOW = 1000  # events. A user's positives among them make one request, unless their contexts differ
_POPULAR = 2000  # clicks of the training log that stand for what was popular before the round


class Drawer:
    """For the `events` of one round. `snapshot` is the feature store from before them."""

    def __init__(self, snapshot: FeatureSnapshot, events: Events, seed: int) -> None:
        self._spec, self._random = snapshot.spec, np.random.default_rng(seed)
        self._horizon = max(int((snapshot.encoder.statistics.horizon or 0) * SECOND), 1)
        users, items = self._past(snapshot, np.unique(users_of(self._spec, events)))
        user_id, item_id = self._spec.data.user_id or "", self._spec.data.item_id or ""
        columns = {
            user_id: np.r_[users, users_of(self._spec, events)],
            item_id: np.r_[items, events.columns[item_id][:, 0]],
        }
        times = np.r_[np.full(len(items), events["time"].min() - 1), events["time"]]
        log = Events.of({name: keys[:, None] for name, keys in columns.items()}, np.ones(len(times)), time=times)
        self._sampler = Sampler(snapshot, log)

    def _past(self, snapshot: FeatureSnapshot, users: Array) -> tuple[Array, Array]:
        """Users and items that stand in for the events before the round, which may have expired.

        They are these users' recent items, as far as the store keeps any, and nobody's clicks on popular items.
        """
        item_id, owned = self._spec.data.item_id, []
        for name, each in snapshot.encoder.timed["pair"].items():
            if isinstance(each, Recents) and snapshot.encoder.operands[name] == (item_id,):
                keys, stamps = each.split(snapshot.totals(name, users))
                owned.append(np.where(stamps > 0, keys, MISSING))
        if histories := [name for name, history in self._spec.histories().items() if history.history == item_id]:
            owned += snapshot.stored("user", users, names=histories).values()
        items = np.concatenate([np.empty((len(users), 0), np.int64), *owned], axis=1)
        users, items = users[(items != MISSING).nonzero()[0]], items[items != MISSING]
        if (activity := snapshot.activity) and (lately := activity.totals[:, 2]).any():
            popular = self._random.choice(activity.items, _POPULAR, p=lately / lately.sum())
            users, items = np.r_[users, np.full(_POPULAR, MISSING)], np.r_[items, popular]
        listed = ~snapshot.is_deleted("item", items)
        return users[listed], items[listed]

    def examples(self, positives: Events) -> Events:
        return self._drawn(positives, TRAINING, _MOST_LEARNED)

    def held_out(self, positives: Events) -> Events:
        """With enough negatives to estimate each positive's rank in the catalog."""
        return self._drawn(positives, _HELD_OUT, _MOST_HELD_OUT)

    def _drawn(self, positives: Events, draws: Draws, most: int) -> Events:
        if not len(positives):
            return positives
        positives = positives.take(np.argsort(positives["time"], kind="stable"))
        windows = [positives.take(slice(start, start + _WINDOW)) for start in range(0, len(positives), _WINDOW)]
        return Events.stack([self._requests(each, draws, -(-most // len(windows))) for each in windows])

    def _requests(self, positives: Events, draws: Draws, most: int) -> Events:
        """They are asked at the window's start, with the histories that each user's first event there had."""
        start, requests = int(positives["time"][0]), self._sampler.requests_of(positives)
        users, firsts = np.unique(users_of(self._spec, positives), return_index=True)
        chosen = positives.take(np.isin(requests, self._random.permutation(np.unique(requests))[:most]))
        window = Window(start, start, max(int(positives["time"][-1]) + 1, start + self._horizon))
        rows = self._sampler.draw(chosen, window, draws, self._random)
        sources = firsts[np.searchsorted(users, users_of(self._spec, rows))]
        histories = {name: positives.columns[name][sources] for name in self._spec.histories()}
        facts = {fact: positives[fact][sources] for fact in ("position", "arrived")}
        return rows.with_columns(rows.columns | histories).with_facts(**facts)
