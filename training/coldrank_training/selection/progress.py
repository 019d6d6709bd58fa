"""Finished fits and timings, kept on disk so that an interrupted selection goes on where it stopped."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import xxhash
from pydantic import BaseModel

from coldrank.bundle.assets import load_columns, save_columns
from coldrank.bundle.card import Quality
from coldrank.bundle.folder import Folder, Format, writing
from coldrank.errors import StoreError
from coldrank.features.values import Array
from coldrank.spec import Spec, Strict
from coldrank_training.data.log import Dataset
from coldrank_training.fitting.fit import Fit, Point
from coldrank_training.fitting.workshop import Job, Workshop

Document = TypeVar("Document", bound=BaseModel)
_STEP = Format("selection step", 1, "coldrank select")
_MARKER = "coldrank-progress"


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _arrays(dataset: Dataset) -> Iterator[Array]:
    for log in (dataset.train, dataset.valid):
        yield from (array for array in (*log.columns.values(), log.labels, log.times, log.teacher) if array is not None)
    for table in (dataset.users, dataset.items):
        yield from (table.index.keys, *table.columns.values())


def fingerprint(spec: Spec, dataset: Dataset, device: str) -> str:
    """Changes with anything that a fit depends on."""
    data = [xxhash.xxh3_64_hexdigest(np.ascontiguousarray(array).tobytes()) for array in _arrays(dataset)]
    return _digest(version("coldrank"), spec.model_dump_json(), data, device)


class Progress:
    """The folder `RUN.progress`. A step is whole or absent, and one that is damaged is done again."""

    def __init__(self, run: Path, key: str) -> None:
        target = run.resolve()
        self.path = target.with_name(f"{target.name}.progress")
        marker = self.path / _MARKER
        if self.path.exists() and not marker.is_file() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise StoreError(f"{self.path} is where progress would be kept, but it holds something else; move it")
        self.resumed = marker.is_file() and marker.read_bytes() == key.encode()
        if not self.resumed:
            self.remove()
            self.path.mkdir(parents=True, exist_ok=True)
            marker.write_text(key, encoding="utf-8")

    def step(self, kind: str, *key: object) -> Path:
        return self.path / kind / _digest(*key)

    def remember(self, step: Path, model: type[Document], make: Callable[[], Document]) -> Document:
        with suppress(StoreError):
            return Folder(step, _STEP).document("result", model)
        result = make()
        shutil.rmtree(step, ignore_errors=True)
        with writing(step, _STEP) as draft:
            draft.document("result", result)
        return result

    def forget(self, kind: str) -> None:
        shutil.rmtree(self.path / kind, ignore_errors=True)
        if [entry.name for entry in self.path.iterdir()] == [_MARKER]:
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


class _Figures(Strict):
    valid: Quality
    curve: list[Point]


class ResumingWorkshop(Workshop):
    """It runs no job twice. A recipe is a repeatable sequence of jobs, so this makes any recipe resumable."""

    def __init__(self, progress: Progress, *, quiet: bool = False) -> None:
        super().__init__(quiet=quiet)
        self.progress = progress

    def run(self, jobs: Sequence[Job]) -> list[Fit]:
        kept = {at: fit for at, job in enumerate(jobs) if (fit := self._load(job))}
        missing = [at for at in range(len(jobs)) if at not in kept]
        for at, fit in zip(missing, self.run_afresh([jobs[at] for at in missing]), strict=True):
            self._save(jobs[at], fit)
            kept[at] = fit
        return [kept[at] for at in range(len(jobs))]

    def run_afresh(self, jobs: Sequence[Job]) -> list[Fit]:
        return super().run(jobs) if jobs else []

    def _step(self, job: Job) -> Path:
        spec, features = job.problem.spec.model_dump_json(), list(job.problem.encoder.features)
        return self.progress.step("fits", job.name, job.l2, job.seed, job.epochs, spec, features)

    def _save(self, job: Job, fit: Fit) -> None:
        shutil.rmtree(self._step(job), ignore_errors=True)
        with writing(self._step(job), _STEP) as draft:
            draft.document("figures", _Figures(valid=fit.valid, curve=fit.curve))
            draft.array("logits", fit.logits)
            save_columns(draft, "weights", {name: each.cpu().numpy() for name, each in fit.model.state_dict().items()})
            save_columns(draft, "optimizer", fit.optimizer)

    def _load(self, job: Job) -> Fit | None:
        try:
            folder = Folder(self._step(job), _STEP)
        except StoreError:
            return None
        figures, model = folder.document("figures", _Figures), job.build()
        model.load_state_dict({name: torch.tensor(array) for name, array in load_columns(folder, "weights").items()})
        model = model.to(job.problem.device).eval().requires_grad_(False)
        optimizer = {name: np.array(array) for name, array in load_columns(folder, "optimizer").items()}
        return Fit(model, figures.valid, np.array(folder.array("logits")), figures.curve, optimizer)
