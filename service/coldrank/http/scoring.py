"""`POST /score`."""

import time
from collections.abc import Callable
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from coldrank.all_items import CHUNK
from coldrank.column_text import has_only_plain_candidates, plain_columns
from coldrank.errors import ColdrankError, WritesOffError
from coldrank.http.footprint import rough_footprint
from coldrank.http.memory import LONG_BODY, Claim
from coldrank.http.metrics import Metrics
from coldrank.http.scheduler import Scheduler
from coldrank.http.settings import Settings
from coldrank.http.wire import has_token, read_body, refusal, require_token, send_json, to_json
from coldrank.ids import Ids
from coldrank.ranker import Ranking, TooManyToEncode
from coldrank.request import ScoreRequest
from coldrank.serving import Serving
from coldrank.traffic.shadows import Shadows
from coldrank.version import Version

Rank = Callable[[ScoreRequest, float | None, int | None], Ranking]  # as `Version.rank`

# The seconds of work for which a request may hold up the event loop: always, on one thread, and if no other request is
# under way, when a second core shares the work.
_BRIEF, _BRIEF_ON_ONE_THREAD, _BRIEF_WHEN_IDLE = 0.0006, 0.003, 0.006
_SECONDS_PER_ID = 1e-7  # to look it up and rank it
# An id that the catalog lacks, or whose counters have moved, goes through the item stage and costs several times as
# much. That shows only once scoring has begun, so a request with more of them starts again on a thread.
_MOST_ENCODED_ON_THE_LOOP = 1000
_PER_ID_BYTE, _PER_OTHER_BYTE = 9, 50  # the most bytes of memory that a byte of a short body becomes
_PER_VALUE = 90  # bytes for a value of a plain column, should it have to become a Python object after all
# For "all": bytes per item of the catalog, per candidate of the chunk that is being scored, and per item of the reply.
_PER_ITEM, _PER_CANDIDATE, _PER_RESULT = 16, 256, 200
_FILTERED_PER_CANDIDATE = 32  # values that `where` checks in the time that it takes to score a candidate
_LONGEST_BRIEF_FILTER = 1 << 14  # bytes of a body with `where` or `exclude`, whose values are read in Python


class ScoreEndpoint:
    """A plain ASGI endpoint, since a framework's parsing and replying would cost more than a small model does."""

    def __init__(self, serving: Serving, settings: Settings, metrics: Metrics) -> None:
        self._serving, self._settings, self._metrics = serving, settings, metrics
        self.scheduler = Scheduler(serving.version.ranker.engine.concurrency, settings.max_queue)
        self._guarded, self._shadows = bool(settings.score_token), Shadows(metrics.comparison)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._guarded and not (self._settings.token and has_token(scope, self._settings.token)):
                self._authorise(scope, explains=False)
            await self._answer(await read_body(scope, receive, self._settings), scope, send)
        except ColdrankError as error:
            self._metrics.refused(error.status)
            scope["error"] = error
            await refusal(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    def _authorise(self, scope: Scope, *, explains: bool) -> None:
        """An explanation holds a user's data, so it takes the write token in place of the scoring one."""
        if explains:
            if not self._settings.token:
                raise WritesOffError("explain: shows users' data, so the server needs a COLDRANK_TOKEN to ask for")
            require_token(scope, self._settings.token, "COLDRANK_TOKEN")
        elif self._guarded:
            require_token(scope, self._settings.score_token, "COLDRANK_SCORE_TOKEN")

    def _is_brief(self, version: Version, request: ScoreRequest, candidates: int, body: bytes) -> bool:
        """Threads only pay where the network, which runs without the GIL, takes longer than the Python around it."""
        ranker, items = version.ranker, request.items
        is_plain = isinstance(items, Ids) or request.is_for_all or has_only_plain_candidates(items, ranker.bundle.spec)
        if (engine := ranker.engine).seconds_per_candidate is None or not is_plain:
            return False
        if request.explain or (request.is_filtered and len(body) > _LONGEST_BRIEF_FILTER):
            return False
        limit = (
            _BRIEF_ON_ONE_THREAD if engine.concurrency == 1 else _BRIEF_WHEN_IDLE if self.scheduler.is_idle else _BRIEF
        )
        return candidates * (engine.seconds_per_candidate + _SECONDS_PER_ID) < limit

    async def _sized(
        self, version: Version, request: ScoreRequest, body: bytes, claim: Claim, deadline: float
    ) -> tuple[int, Rank]:
        """The number of a request's candidates, and what ranks them. A request for all items also claims their memory.

        `where` may leave a few of a million, and the queue must know that. So such a filter is a job of its own.
        """
        if not request.is_for_all:
            return request.size(), version.rank
        size = version.ranker.catalog_size(version.live)
        if not version.ranker.ranks_all_itself():
            return size, version.rank
        results = min(size, request.top_k or 0)
        claim.add_arrays(_PER_ITEM * size + _PER_CANDIDATE * min(size, CHUNK) + _PER_RESULT * results)
        if not request.where or self._is_brief(version, request, size, body):
            return size, version.rank
        cost = size * len(request.where) // _FILTERED_PER_CANDIDATE

        def select() -> tuple[int, Rank]:
            self._serving.catch_up_if_overdue()
            selection = version.ranker.select(request, live := version.live)

            def rank(request: ScoreRequest, deadline: float | None, most_encoded: int | None) -> Ranking:
                return version.ranker.rank(request, live, deadline, most_encoded, selection)  # `version` stays open

            return len(selection.places), rank

        return await self.scheduler.run(select, cost, deadline, self._is_brief(version, request, cost, body))

    async def _answer(self, body: bytes, scope: Scope, send: Send) -> None:
        arrived, claim = time.perf_counter(), scope["claim"]
        if self._guarded and b'"explain"' not in body:  # the write token has come this far in case it is there
            self._authorise(scope, explains=False)
        if len(body) > LONG_BODY:
            request = await claim.on_parser_thread(ScoreRequest.parse, body)
        else:
            request = ScoreRequest.parse(body)
            claim.add_objects(_short_footprint(body, request))
        self._authorise(scope, explains=request.explain)
        routing, comparison = self._serving.routing, self._metrics.comparison
        route = routing.choose(request)
        try:
            reply, ranking = await self._rank(route.version, route.adapted(request), body, claim, arrived)
        except ColdrankError:
            if route.stint:
                comparison.failed(route.stint)
            raise
        if route.stint:
            comparison.answered(route.stint, ranking)
        await send_json(send, reply)
        if routing.shadows:
            has_room = self.scheduler.is_idle and not claim.is_heavy and not request.explain
            self._shadows.offer(routing.shadows, request, ranking, has_room=has_room)

    async def _rank(
        self, version: Version, request: ScoreRequest, body: bytes, claim: Claim, arrived: float
    ) -> tuple[bytes, Ranking]:
        is_main = version is self._serving.version  # only its inputs are sampled
        parsed, deadline = time.perf_counter(), arrived + (request.timeout_ms or self._settings.timeout_ms) / 1000
        size, rank = await self._sized(version, request, body, claim, deadline)

        def work(most_encoded: int | None = None) -> tuple[bytes, Ranking]:
            started = time.perf_counter()
            self._serving.catch_up_if_overdue()
            ranking = rank(request, deadline, most_encoded)
            ranked = time.perf_counter()
            reply = to_json(ranking.reply())
            ranking.seconds |= {
                "parse": parsed - arrived,
                "queue": started - parsed,
                "reply": time.perf_counter() - ranked,
            }
            if is_main and claim.is_heavy:  # it must not stay in memory to be sampled later
                self._metrics.skew.measure(request)
            return reply, ranking

        brief = self._is_brief(version, request, size, body)
        try:
            first_try = partial(work, _MOST_ENCODED_ON_THE_LOOP) if brief else work
            reply, ranking = await self.scheduler.run(first_try, size, deadline, brief)
        except TooManyToEncode:
            reply, ranking = await self.scheduler.run(work, size, deadline)
        self._metrics.answered(
            time.perf_counter() - arrived, ranking.seconds, ranking.candidates, ranking.unknown_items
        )
        if is_main and not claim.is_heavy:
            self._metrics.skew.offer(request)
        return reply, ranking


def _short_footprint(body: bytes, request: ScoreRequest) -> int:
    """Plain ids and plain columns stay in the body, so the usual request needs no look at its text."""
    if columns := plain_columns(request.items):
        text, values = sum(each.end - each.start for each in columns), sum(map(len, columns))
        return 2 * text + _PER_VALUE * values + _PER_OTHER_BYTE * (len(body) - text)
    if not isinstance(request.items, Ids):
        return rough_footprint(body)
    ids: int = request.items.spans.item(-1) - request.items.spans.item(0)
    return _PER_ID_BYTE * ids + _PER_OTHER_BYTE * (len(body) - ids)
