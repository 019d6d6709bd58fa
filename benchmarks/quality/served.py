"""Scoring test rows over HTTP. Requests carry only ids and the context, as a client's would."""

import http.client
import os
import secrets
import tempfile
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from coldrank.bench.generator import LOOPBACK
from coldrank.bench.server import serving
from coldrank.bundle.bundle import Bundle
from coldrank.spec import Spec
from quality import figures
from quality.figures import Figure
from quality.logs import Log, Row, grouped

DELAY = timedelta(minutes=5)
_WAIT_SECONDS = 120
_EVENTS_PER_WRITE = 5000


class Client:
    def __init__(self, connection: http.client.HTTPConnection, token: str, spec: Spec) -> None:
        self._connection, self._headers = connection, {"Content-Type": "application/json"}
        self._headers["Authorization"] = f"Bearer {token}"
        self.data, self.context = spec.data, list(spec.columns("context"))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        self._connection.request("POST", path, orjson.dumps(body), self._headers)
        reply = self._connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(f"{path} answered {reply.status}: {reply.read().decode()}")
        return orjson.loads(reply.read())

    def score(self, rows: list[Row], **fields: Any) -> list[float]:
        """The rows share their user and context."""
        user_id, item_id = self.data.user_id, self.data.item_id
        asker = {"user": {user_id: rows[0][user_id]}, "context": {name: rows[0][name] for name in self.context}}
        return self.post("/score", {**asker, "items": [row[item_id] for row in rows], **fields})["scores"]


@contextmanager
def client_of(bundle: Path) -> Iterator[Client]:
    """A new server with an empty live state, and one connection to it."""
    token, spec = secrets.token_hex(16), Bundle(bundle, verify=False).spec
    with tempfile.TemporaryDirectory(prefix="coldrank-accuracy-") as state:
        options = [f"--state={state}", "--threads=1", f"--timeout-ms={_WAIT_SECONDS * 1000}"]
        with (
            serving(bundle, options, os.environ | {"COLDRANK_TOKEN": token}) as server,
            closing(http.client.HTTPConnection(LOOPBACK, server.port, timeout=_WAIT_SECONDS)) as connection,
        ):
            yield Client(connection, token, spec)


def served_figures(log: Log, bundle: Path) -> dict[str, Figure]:
    if not log.has_label:
        chosen = log.chosen()
        with client_of(bundle) as client:
            bodies = ({"user": {"user_id": user}, "items": "all", "top_k": figures.TOP} for user in chosen)
            rankings = [client.post("/score", body)["items"] for body in bodies]
        return figures.over_the_catalog(chosen, rankings)
    if not log.has_requests:
        return {"GAUC": figures.gauc(log.test, scores_by_user(bundle, log.test))}
    live, frozen = (_scores_by_request(bundle, log.test, with_feedback) for with_feedback in (True, False))
    return figures.by_request(log.test, live, frozen)


def scores_by_user(bundle: Path, rows: list[Row]) -> np.ndarray:
    """One request per user and context, with no time and no feedback."""
    scores = np.empty(len(rows))
    with client_of(bundle) as client:
        for group in grouped(rows, [client.data.user_id, *client.context]).values():
            scores[group] = client.score([rows[at] for at in group])
    return scores


def _scores_by_request(bundle: Path, rows: list[Row], with_feedback: bool) -> np.ndarray:
    """The requests in order, each with its time. Each minute's feedback is sent once all of it is `DELAY` old."""
    requests = sorted(grouped(rows, ["user_id", "request_id"]).values(), key=lambda group: rows[group[0]]["time"])
    events = sorted((row | {"event_id": at} for at, row in enumerate(rows)), key=lambda event: event["time"])
    times, scores, sent = [event["time"] for event in events], np.empty(len(rows)), 0
    with client_of(bundle) as client:
        for group in requests:
            now = rows[group[0]]["time"]
            due = bisect_left(times, now.replace(second=0, microsecond=0) - DELAY) if with_feedback else 0
            while sent < due:
                batch = events[sent : min(due, sent + _EVENTS_PER_WRITE)]
                client.post("/feedback", {"events": batch})
                sent += len(batch)
            scores[group] = client.score([rows[at] for at in group], time=now)
    return scores
