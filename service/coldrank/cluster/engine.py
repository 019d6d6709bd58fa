"""An `Engine` whose work is done by the scorers."""

import time
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from coldrank.bundle.bundle import Bundle
from coldrank.cluster.parts import join, part, pieces
from coldrank.cluster.settings import ClusterSettings
from coldrank.engines.base import Query, Scored
from coldrank.errors import ColdrankError, OverloadError, StoreError
from coldrank.features.encoder import Tensors

LOAD_SECONDS = 600  # the longest wait for the scorers, whatever the deadline
_POLL_SECONDS = 0.1
_TRIES = 3  # per part, so that one which kills its scorer does not go on to kill them all
_IN_FLIGHT = 4  # requests per scoring thread; a part spends much of its time on the way


class SplitEngine:
    """It belongs to one version, which every part names. Making it loads that version on all the running scorers."""

    note = ""
    seconds_per_candidate: float | None = None

    def __init__(self, scorers: DeploymentHandle[Any], settings: ClusterSettings, bundle: Bundle) -> None:
        self._scorers, self._settings = scorers, settings
        self._score = scorers.options(method_name="score")
        self._model = bundle.version, bundle.folder.source
        self.concurrency = _IN_FLIGHT * settings.replicas * settings.threads
        # What the scorers use, which on unlike machines is more than one thing.
        self.name, self.device, paths = (
            "+".join(sorted(set(filter(None, each)))) for each in zip(*self._prepare(), strict=True)
        )
        self.native_path = paths or None

    def _prepare(self) -> list[tuple[str, str, str | None]]:
        """A scorer that has died is passed over, since its replacement loads what it is asked for."""
        deadline = time.monotonic() + LOAD_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            with suppress(RayServeException, TimeoutError):  # none is running yet
                asked = self._scorers.broadcast("prepare", *self._model)
                answers = asked.results(timeout_s=left, return_exceptions=True)
                for answer in answers:
                    if isinstance(answer, RayTaskError):
                        raise StoreError(f"a scorer cannot load it: {answer.cause}")
                if ready := [answer for answer in answers if isinstance(answer, tuple)]:
                    return ready
            time.sleep(_POLL_SECONDS)
        raise StoreError(f"no scorer was ready within {LOAD_SECONDS} s; `serve status` says why")

    def prepare_items(self, encoded: Tensors) -> Tensors:
        """The scorers run the item stage, since a front has no engine of its own."""
        return encoded

    def score(self, query: Query) -> Scored:
        settings = self._settings
        deadline = query.deadline or time.perf_counter() + settings.timeout_ms / 1000
        slices = pieces(len(query.rows), settings.replicas, settings.min_part)
        waiting = {at: part(query, piece) for at, piece in enumerate(slices)}
        answers: dict[int, Scored] = {}
        for _ in range(_TRIES):
            answers |= self._ask({at: each for at, each in waiting.items() if at not in answers}, deadline)
            if len(answers) == len(slices):
                return join(slices, [answers[at] for at in waiting])
        raise OverloadError("the scorers that were sent this request died")

    def _ask(self, parts: dict[int, Query], deadline: float) -> dict[int, Scored]:
        """The answers to all the parts but those whose scorer died."""
        sent: dict[int, Any] = {at: self._score.remote(*self._model, query) for at, query in parts.items()}
        answers = {}
        try:
            for at, response in list(sent.items()):
                with suppress(RayActorError):
                    answers[at] = response.result(timeout_s=min(max(deadline - time.perf_counter(), 0), LOAD_SECONDS))
                del sent[at]
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, ColdrankError) else error from None
        except TimeoutError as error:
            raise OverloadError("the scorers did not answer within the deadline") from error
        except RayServeException as error:
            raise OverloadError("no scorer is available") from error
        finally:
            for response in sent.values():
                response.cancel()
        return answers

    def close(self) -> None:
        """The scorers drop a version by themselves, once newer ones crowd it out."""
