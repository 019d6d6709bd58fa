"""A front's calls to the scorers, for one version of the model."""

import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from coldrank.cluster.scorer import LEASE_SECONDS, Model
from coldrank.errors import ColdrankError, OverloadError, StoreError

LOAD_SECONDS = 600  # the longest wait for the scorers, whatever the deadline
_POLL_SECONDS = 0.1
_TRIES = 3  # per call, so that one which kills its scorer does not go on to kill them all
Shards = Sequence[DeploymentHandle[Any]]  # a deployment for each shard; one, if the catalog is not sharded


class Call(NamedTuple):
    shard: int  # any of its scorers may answer
    arguments: tuple[object, ...]


class Scorers:
    """For as long as it is open, it renews the lease on which they keep the version loaded."""

    def __init__(self, shards: Shards, version: str, path: Path) -> None:
        self._shards, self._model, self._holder = shards, Model(version, path), uuid.uuid4().hex
        self._silent: set[int] = set()  # shards that have failed a call, and not answered since
        closed = threading.Event()
        self.close = weakref.finalize(self, closed.set)
        arguments = shards, self._model, self._holder, self._silent, closed
        threading.Thread(target=_renew, args=arguments, daemon=True).start()

    def answering(self) -> Sequence[int]:
        """The shards to give work that any of them can do. If none is known to answer, that is all of them."""
        shards = range(len(self._shards))
        return [shard for shard in shards if shard not in self._silent] or shards

    def prepare(self) -> list[tuple[str, str, str | None]]:
        """Load the version on all the running scorers, and on at least one of each shard. Returns what they run on.

        A scorer that has died is passed over, since its replacement loads what it is asked for.
        """
        deadline, waiting, ready = time.monotonic() + LOAD_SECONDS, dict(enumerate(self._shards)), []
        while waiting and time.monotonic() < deadline:
            asked = {at: shard.broadcast("prepare", self._model, self._holder) for at, shard in waiting.items()}
            for at, response in asked.items():
                with suppress(RayServeException, TimeoutError):  # none is running yet
                    for answer in response.results(
                        timeout_s=max(deadline - time.monotonic(), 0), return_exceptions=True
                    ):
                        if isinstance(answer, RayTaskError):
                            raise StoreError(f"a scorer cannot load it: {answer.cause}")
                        if isinstance(answer, tuple):
                            ready.append(answer)
                            waiting.pop(at, None)
            time.sleep(_POLL_SECONDS * bool(waiting))
        if waiting:
            raise StoreError(
                f"{self._named(min(waiting))} were not ready within {LOAD_SECONDS} s; `serve status` says why"
            )
        return ready

    def ask(self, method: str, calls: Sequence[Call], deadline: float) -> list[Any]:
        """The answers to all the calls, which run at once, or else an error. `deadline` is on `time.perf_counter`."""
        answers: dict[int, Any] = {}
        waiting = dict(enumerate(calls))
        for _ in range(_TRIES):
            answers |= self._ask_once(method, waiting, deadline)
            if not (waiting := {at: call for at, call in waiting.items() if at not in answers}):
                return [answers[at] for at in range(len(calls))]
        raise self._failure(next(iter(waiting.values())), "that were sent this request died")

    def _ask_once(self, method: str, calls: dict[int, Call], deadline: float) -> dict[int, Any]:
        """Without the answers of scorers that died."""
        sent = {at: getattr(self._shards[c.shard], method).remote(self._model, *c.arguments) for at, c in calls.items()}
        answers = {}
        try:
            for at, response in list(sent.items()):
                with suppress(RayActorError):
                    answers[at] = response.result(timeout_s=min(max(deadline - time.perf_counter(), 0), LOAD_SECONDS))
                    self._silent.discard(calls[at].shard)
                del sent[at]
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, ColdrankError) else error from None
        except TimeoutError as error:
            raise self._failure(calls[at], "did not answer within the deadline") from error
        except RayServeException as error:
            raise self._failure(calls[at], "are not available") from error
        finally:
            for response in sent.values():
                response.cancel()
        return answers

    def _named(self, shard: int) -> str:
        return "the scorers" + (f" of shard {shard + 1} of {len(self._shards)}" if len(self._shards) > 1 else "")

    def _failure(self, call: Call, problem: str) -> OverloadError:
        self._silent.add(call.shard)
        meaning = ". That shard is down or overloaded, and a reply would lack its items" * (len(self._shards) > 1)
        return OverloadError(f"{self._named(call.shard)} {problem}{meaning}")


def _renew(shards: Shards, model: Model, holder: str, silent: set[int], closed: threading.Event) -> None:
    """The last round ends the lease. A scorer that misses it lets the lease run out."""
    is_open = True
    while is_open:
        is_open = not closed.wait(LEASE_SECONDS / 6)
        for number, shard in enumerate(shards):
            with suppress(RayError, RayServeException, TimeoutError):
                shard.broadcast("lease", model, holder, LEASE_SECONDS * is_open).results(timeout_s=1)
                silent.discard(number)
