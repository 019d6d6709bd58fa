"""Visitors of the shop, who use a server as a real site would: it ranks their pages, and gets their clicks."""

import http.client
import secrets
from collections import defaultdict
from contextlib import closing
from typing import Any

import numpy as np
import orjson

from coldrank.bench.generator import LOOPBACK
from coldrank.errors import ColdrankError
from coldrank_training.shop.logs import PAGE, Shop

CANDIDATES = 40
_EVENTS_PER_WRITE = 400
_PATIENCE_SECONDS = 60


def visit(port: int, pages: int, *, token: str, score_token: str) -> dict[str, list[int]]:
    """Returns the label of each impression, by the id of the model that ranked it.

    The server has to be on this machine, since made-up clicks must not reach a real one by a slip.
    """
    shop, random, visit_id = Shop(), np.random.default_rng(), secrets.token_hex(4)
    rows = {name: column.reshape(pages, -1) for name, column in shop.pages(pages, CANDIDATES, random).items()}
    labels, events = defaultdict[str, list[int]](list), list[dict[str, Any]]()
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=_PATIENCE_SECONDS)) as server:
        for page in range(pages):
            user, tab = rows["user_id"][page, 0], rows["tab"][page, 0]
            request = {"user": {"user_id": user}, "context": {"tab": tab}, "items": rows["item_id"][page]}
            request |= {"top_k": PAGE, "timeout_ms": 1000 * _PATIENCE_SECONDS}
            reply = _post(server, "/score", request, score_token)
            shown = np.array(reply["items"], int)
            clicks = (random.random(len(shown)) < shop.chances_today(user, shown, tab)).astype(int)
            labels[reply["model"]] += clicks.tolist()
            shared = {"request_id": f"{visit_id}-{page}", "user_id": user, "tab": tab, "model": reply["model"]}
            events += [
                shared | {"event_id": f"{visit_id}-{page}-{item}", "item_id": item, "click": click}
                for item, click in zip(shown, clicks, strict=True)
            ]
            if len(events) >= _EVENTS_PER_WRITE or page == pages - 1:
                _post(server, "/feedback", {"events": events}, token)
                events = []
    return labels


def _post(server: http.client.HTTPConnection, route: str, body: dict[str, Any], token: str) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token.strip()}"}
    try:
        server.request("POST", route, orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY), headers)
        reply = server.getresponse()
        text = reply.read()
    except (OSError, http.client.HTTPException) as error:
        raise ColdrankError(
            f"no server answers on port {server.port} ({error}). Start `coldrank serve`, or name its --port"
        ) from error
    if reply.status != 200:
        raise ColdrankError(
            f"{route} answered {reply.status}: {text.decode(errors='replace')}\nThe server needs --state, a model of "
            "the log of `coldrank simulate clicks`, and the same COLDRANK_TOKEN as this command"
        )
    return orjson.loads(text)
