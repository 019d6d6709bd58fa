"""A run: a trained model on disk, with all that export and online learning need of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.card import Precision, Quality
from coldrank.bundle.folder import Folder, Format, writing
from coldrank.bundle.sample import Sample
from coldrank.bundle.snapshot import FeatureSnapshot, load_columns, save_columns
from coldrank.errors import StoreError
from coldrank.events.batch import Events
from coldrank.features.values import Columns
from coldrank.spec import Strict
from coldrank_export.writer import Holdout, write_bundle
from coldrank_training.metrics import Evaluator, Point
from coldrank_training.models import MODELS, Network

RUN = Format("run", 4, "coldrank train")
_FACTS = ("request", "chance", "view", "teacher")  # of held-out rows, that their figures need


class Trial(Strict):
    """One fit of the recipe."""

    name: str
    l2: float
    valid: Quality
    curve: list[Point]


class Refit(Strict):
    """The last step of training, in which the model learned the rows that had been held out."""

    rows: int
    quality: dict[str, Quality]  # of the refitted model, on a file that was given as `test`, which it did not learn

    def __str__(self) -> str:
        exception = ', except those marked "refitted"' if self.quality else ""
        return (
            f"The final model was refitted on the {self.rows:,} rows that had been held out. "
            f"The figures were measured before that{exception}."
        )


class Summary(Strict):
    """Every figure outside `refit` was measured before it, with a model that had learned the training rows alone."""

    model: str
    train_rows: int
    l2: float
    ranker_share: float = 0  # of a shown row's target, which came from `train.teacher_column`
    chosen: str  # the trial that won
    trials: list[Trial]
    quality: dict[str, Quality]  # by split
    popularity: dict[str, Quality]  # of the item's smoothed click rate, by split
    teacher: str | None = None
    teacher_quality: dict[str, Quality] = {}  # noqa: RUF012
    undistilled: dict[str, Quality] = {}  # noqa: RUF012  # of the best single fit
    recall: float | None = None  # of the teacher's top 10 in this model's top 100, of 1,000
    undistilled_recall: float | None = None
    earlier: dict[str, Quality] = {}  # noqa: RUF012  # of the run that a warm start began with, on the same rows
    refit: Refit | None = None
    seconds: float = 0


@dataclass(frozen=True)
class Run:
    summary: Summary
    model: Network
    snapshot: FeatureSnapshot
    sample: Sample
    holdouts: dict[str, Events]  # raw rows by split
    optimizer: Columns = field(default_factory=dict)

    def save(self, path: Path, extra_files: Mapping[str, str] | None = None) -> None:
        with writing(path, RUN) as draft:
            draft.document("summary", self.summary, indent=1)
            draft.document("sample", self.sample)
            self.snapshot.save(draft)
            save_columns(draft, "weights", self.model.arrays())
            save_columns(draft, "optimizer", self.optimizer)
            for split, log in self.holdouts.items():
                save_columns(draft, split, log.columns)
                draft.array(f"{split}/labels", log.labels)
                for fact in set(_FACTS).intersection(log.table.column_names):
                    draft.array(f"{split}/{fact}", log[fact])
            for name, text in (extra_files or {}).items():
                draft.file(name).write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Run":
        folder = Folder(path, RUN)
        summary, snapshot = folder.document("summary", Summary), FeatureSnapshot.load(folder)
        try:
            model = MODELS[summary.model](snapshot.encoder).eval().restored(load_columns(folder, "weights"))
        except (KeyError, RuntimeError) as error:
            raise StoreError(f"the weights in {path} do not fit a {summary.model} model of its spec") from error
        holdouts = {split: _holdout(folder, split) for split in summary.quality}
        return cls(
            summary, model, snapshot, folder.document("sample", Sample), holdouts, load_columns(folder, "optimizer")
        )

    def export(self, path: Path, precision: Precision = "fp16") -> Bundle:
        holdouts = {
            split: Holdout(log.columns, len(log), Evaluator.of(log, self.snapshot.spec), self._earlier(split))
            for split, log in self.holdouts.items()
        }
        return write_bundle(path, self.summary.model, self.model, self.snapshot, self.sample, holdouts, precision)

    def _earlier(self, split: str) -> Quality | None:
        """For rows that the refit learned, the figures from before it."""
        if self.summary.refit is None or split in self.summary.refit.quality:
            return None
        return self.summary.quality[split].model_copy(update={"before_refit": True})


def _holdout(folder: Folder, split: str) -> Events:
    facts = {fact: folder.array(f"{split}/{fact}") for fact in _FACTS if f"{split}/{fact}.npy" in folder.files}
    return Events.of(load_columns(folder, split), folder.array(f"{split}/labels"), None, **facts)
