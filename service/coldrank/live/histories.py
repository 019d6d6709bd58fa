"""Histories in the live state. They are kept in the users' rows, which are written together with the events."""

from dataclasses import replace

import numpy as np

from coldrank.events.batch import Events
from coldrank.features.index import KeyIndex
from coldrank.features.layers import Layers
from coldrank.features.store import FeatureStore
from coldrank.features.table import Table
from coldrank.features.values import MISSING, Array, choose, is_missing
from coldrank.live.rows import Row, stored_rows
from coldrank.live.store import Store


def with_histories(events: Events, features: FeatureStore, store: Store) -> tuple[Events, dict[int, Row]]:
    """Each event with the histories of its moment, unless it has its own, and the new rows of those who clicked."""
    histories = features.spec.histories()
    if not histories:
        return events, {}
    users, times, clicks = events.columns[features.spec.data.user_id or ""][:, 0], events["time"], events["label"]
    rows = stored_rows(store, "user", np.unique(users).tolist())
    tied = replace(features, ties={name: _ties(rows, name, history.length) for name, history in histories.items()})
    seen, after = tied.replay_histories(events.columns, times, clicks)
    last_clicks = {user: at for at in np.flatnonzero(clicks).tolist() if (user := int(users[at])) != MISSING}
    latest, columns = after.stored("user", np.fromiter(last_clicks, np.int64), names=list(histories)), {}
    for name, history in histories.items():
        for (user, at), values in zip(last_clicks.items(), latest[name], strict=True):
            rows[user]["values"][name] = _present(values)
            rows[user].setdefault("sources", {})[name] = history.history
            rows[user].setdefault("ties", {})[name] = int(times[at]), _present(seen[name][at])
        columns[name] = choose(~events.views | ~is_missing(events.columns[name]), events.columns[name], seen[name])
    return events.with_columns(events.columns | columns), {user: rows[user] for user in last_clicks}


def _ties(rows: dict[int, Row], name: str, length: int) -> Layers:
    ties = {user: row["ties"][name] for user, row in rows.items() if name in row.get("ties", ())}
    times = np.array([[time] for time, _ in ties.values()])
    before = np.array([(values + [MISSING] * length)[:length] for _, values in ties.values()])
    return Layers().plus(Table(KeyIndex(np.fromiter(ties, np.int64)), {"time": times, "before": before}))


def _present(keys: Array) -> list[int]:
    return [key for key in keys.tolist() if key != MISSING]
