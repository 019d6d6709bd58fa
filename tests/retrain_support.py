"""What the tests of exports and warm starts share: small runs, and a live state that is written to in this process."""

import shutil

import pyarrow.parquet as pq
import torch
import yaml

from coldrank.live.export.files import export_events
from coldrank.live.features import LiveFeatures
from coldrank.live.opening import open_store
from coldrank.live.writer import Writer
from coldrank.spec import load_spec
from coldrank_training.data.dataset import load_dataset
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.refit import refit
from coldrank_training.run import Run
from coldrank_training.warm_start import continued_spec, warm_start
from feed_support import LABELS, OBJECTIVES, with_outcomes, write_feed
from support import write_small_log
from timed_support import write_timed_log

CPU, DAY = torch.device("cpu"), 86_400
_LOGS = {
    "plain": lambda folder: write_small_log(folder, 3000, 30, 150),
    "timed": write_timed_log,
    "positives": lambda folder: write_timed_log(folder, label=False),
    "objectives": lambda folder: write_feed(folder, with_outcomes(200), {"label": LABELS, "objectives": OBJECTIVES}),
}


def trained(spec_path, earlier=None):
    """As `train --quick` or `train --from` does it, and as it is after being saved and opened again."""
    spec, root = load_spec(spec_path), spec_path.parent
    with Trainer(quiet=True) as trainer:
        if earlier:
            spec = continued_spec(spec, earlier)
            dataset = load_dataset(spec, root, earlier.snapshot, earlier.sample)
            _, run = warm_start(spec, earlier, dataset, CPU, trainer)
        else:
            recipe = Recipe(spec, load_dataset(spec, root), CPU, trainer)
            run = refit(recipe, recipe.train("cold", quick=True))
    run.save(path := root / f"run-{len(list(root.glob('run-*')))}")
    return Run.load(path)


def first_day(built, folder, kind="plain"):
    """Copies a small simulated log to `folder`. Returns its spec's path, and the run that was trained on it."""
    shutil.copytree(built(f"first-day-{kind}", lambda path: trained(_LOGS[kind](path))), folder, dirs_exist_ok=True)
    return folder / "spec.yaml", Run.load(folder / "run-0")


def with_data(spec_path, **settings):
    document = yaml.safe_load(spec_path.read_text())
    document["data"] |= settings
    spec_path.write_text(yaml.safe_dump(document, sort_keys=False))
    return spec_path


class State:
    """A live state, written to through a run's features as a server would."""

    def __init__(self, run, location):
        self.store = open_store(location)
        self._features = LiveFeatures.of(run.snapshot, {}, self.store)
        self.writer = Writer(self.store, self.latest)

    def latest(self):
        self._features = self._features.caught_up(self.store)
        return self._features

    def send(self, rows):
        features = self.latest()
        return self.writer.record(features.converter.feedback(rows))

    def export(self, output):
        """The rows that were written, in their order."""
        file = export_events(self.store, output).file
        return file and pq.read_table(file).to_pylist()
