"""`coldrank init` and `coldrank train`, as one function."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pyarrow as pa

from coldrank.arrays import is_frame
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Precision
from coldrank.engines.base import Device
from coldrank.errors import SpecError
from coldrank.extras import require
from coldrank.spec import Spec
from coldrank_training import stages
from coldrank_training.api.frames import AnyPath, Rows, as_files, title
from coldrank_training.api.logs import evaluate, score_log
from coldrank_training.api.specs import changed, check_has_its_frames, given_spec
from coldrank_training.progress_bar import ProgressBar
from coldrank_training.ranking_metrics import described

if TYPE_CHECKING:
    from coldrank_training.run import Run


class FittedRun:
    """A trained model in memory. `quality` has its figures on the held-out rows, by split."""

    def __init__(self, run: "Run", files: Mapping[str, str], notes: str) -> None:
        self._run, self._files = run, files
        self.spec, self.summary, self.quality = run.snapshot.spec, run.summary, run.summary.quality
        self.notes = notes  # what `init` says about the spec that it drafted

    def __repr__(self) -> str:
        figures = "; ".join(f"{split}: {described(quality)}" for split, quality in self.quality.items())
        return f"<{self.summary.model} run of {self.summary.train_rows:,} rows. {figures}>"

    def save(self, path: AnyPath) -> None:
        """Writes the folder that `coldrank train` would, with its report."""
        self._run.save(Path(path), self._files)

    def export(self, path: AnyPath, precision: Precision = "fp16") -> Bundle:
        """Writes the folder that `coldrank export` would."""
        if precision not in get_args(Precision):
            raise SpecError(f"precision: expected one of {', '.join(get_args(Precision))}, got {precision!r}")
        return self._run.export(Path(path), precision)

    @cached_property
    def bundle(self) -> Bundle:
        """The default export, made on first use. Its files last as long as it does."""
        folder = tempfile.mkdtemp(prefix="coldrank-")
        try:
            bundle = self.export(Path(folder, "bundle"))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(bundle, shutil.rmtree, folder, ignore_errors=True)
        return bundle

    def evaluate(
        self, log: Rows | None = None, *, by: str | None = None, replay: bool = False, delay: str | None = None
    ) -> dict[str, Any]:
        """`coldrank.evaluate` of its bundle."""
        return evaluate(self.bundle, log, by=by, replay=replay, delay=delay)

    def score(
        self, log: Rows, *, keep: str | Sequence[str] = (), replay: bool = False, delay: str | None = None
    ) -> pa.Table:
        """`coldrank.score_log` of its bundle."""
        return score_log(self.bundle, log, keep=keep, replay=replay, delay=delay)


def fit(
    log: Rows | None = None,
    *,
    valid: Rows | None = None,
    test: Rows | None = None,
    users: Rows | None = None,
    items: Rows | None = None,
    spec: AnyPath | Spec | None = None,
    changes: Mapping[str, Any] | None = None,
    start: AnyPath | FittedRun | None = None,
    model: str | None = None,
    quick: bool = False,
    device: Device = "auto",
    seed: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> FittedRun:
    """Drafts a spec, and trains a model on it. Each table is a data frame or a path.

    `options` are those of `coldrank init`, such as `label="click"` and `user_id="user"`. A `spec` takes their place,
    and the tables that are given then replace its files. `changes` are laid over either: `{"train": {"epochs": 2}}`.

    `start` is an earlier run to go on from, as for `train --from`. Its own spec is then the default.
    """
    require("train", "coldrank.fit")
    from coldrank_training.data.init import InitOptions, draft_of
    from coldrank_training.data.init import described as about_draft
    from coldrank_training.fitting.encoded import pick_device
    from coldrank_training.fitting.trainer import Trainer
    from coldrank_training.training_run import Training, report_of

    if log is None and spec is None:
        raise SpecError("give a log, or a spec that names one")
    if options and (spec is not None or start is not None):
        given = "`start`" if spec is None else "a spec"
        raise SpecError(f"{min(options)}: is no option of `fit` with {given}; put any setting in `changes`")
    if device not in get_args(Device):
        raise SpecError(f"device: expected one of {', '.join(get_args(Device))}, got {device!r}")
    earlier = None if start is None else _run_of(start)
    if earlier and spec is None:
        spec = changed(earlier.snapshot.spec, {"data": {"valid": None, "test": None}})
    roles = {"train": log, "valid": valid, "test": test, "users": users, "items": items}
    tables = {role: table for role, table in roles.items() if table is not None}
    with as_files(tables) as paths:
        if spec is None:
            draft = draft_of(InitOptions.of(**options | paths))
            chosen, root, notes = draft.spec, Path(), about_draft(draft)
        else:
            (chosen, root), notes = given_spec(spec, paths), ""
        chosen = changed(chosen, changes or {})
        chosen = chosen if seed is None else changed(chosen, {"train": {"seed": seed}})
        check_has_its_frames(chosen, roles)
        training = Training.read(chosen, root, model, earlier)
    titles = {role: title(role) for role, table in tables.items() if is_frame(table)}
    training = replace(training, spec=changed(training.spec, {"data": titles}))
    plan = stages.of_training(training.spec, quick=quick, is_warm=earlier is not None)
    with ProgressBar(plan, quiet=quiet) as bar, Trainer(bar=bar) as trainer:
        bar.console.print(*filter(None, [notes, *training.dataset.notes]), sep="\n")
        measured, run = training.runs(pick_device(device), trainer, quick=quick)
    return FittedRun(run, report_of(measured, run), notes)


def _run_of(start: AnyPath | FittedRun) -> "Run":
    from coldrank_training.run import Run

    if not isinstance(start, FittedRun | str | os.PathLike):
        raise SpecError(f"start: expected what `fit` returned or the path of a run, got a {type(start).__name__}")
    return start._run if isinstance(start, FittedRun) else Run.load(Path(start))
