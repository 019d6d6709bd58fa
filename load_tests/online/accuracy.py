"""Online against frozen, on a real log's test days or on a simulated log whose tastes shift.

    python load_tests/online/accuracy.py days SPEC RUN
    python load_tests/online/accuracy.py shift
    python load_tests/online/accuracy.py late

Events go through the store, the learner and its gate. Each is scored before it is sent, by the bundle that is being
served, with the live counters and histories as of the last write. The frozen model is the run's own bundle.

A request's candidates share the user's counters, but a user's rows in a log do not, and GAUC compares those rows. So
`days` also scores each event with the counters that read the user's id held as the run has them.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from coldrank.bench.tables import markdown
from coldrank.bundle.registry import ModelRegistry
from coldrank.events.batch import Events
from coldrank.live.features import LiveFeatures
from coldrank.live.opening import open_store
from coldrank.live.writer import Writer
from coldrank.spec import Spec, load_spec
from coldrank_export.offline import score_rows
from coldrank_training.data.dataset import load_dataset
from coldrank_training.data.log import Dataset, StoredLog
from coldrank_training.data.simulate import Simulation
from coldrank_training.fitting.recipe import Recipe
from coldrank_training.fitting.trainer import Trainer
from coldrank_training.metrics import Evaluator
from coldrank_training.online.follow import Feeder, as_events
from coldrank_training.online.learner import learning
from coldrank_training.online.ownership import personal_counters
from coldrank_training.online.settings import Settings
from coldrank_training.run import Run

WRITE = 500  # events
DAY = 86_400_000_000


def in_order(log: Events) -> Events:
    return log.take(np.argsort(log.times, kind="stable"))


def replay(run: Path, folder: Path, log: Events, round_events: int):
    """The frozen bundle, and the online scores of a time-ordered log: live, and with users' counters held."""
    store, registry = open_store(folder / "state"), ModelRegistry.create(folder / "models")
    settings = Settings(label_window=0, min_events=round_events, keep=1000)
    events, scores, rounds, features = as_events(log), [], 0, None
    with learning(run, store, registry, settings) as learner:
        feeder, (_, frozen) = Feeder(learner), registry.current()
        for start in range(0, len(events), WRITE):
            if features is None:
                _, bundle = registry.current()
                features = LiveFeatures.of(bundle.snapshot, bundle.card.digits, store)
            features, part = features.caught_up(store), events.take(slice(start, start + WRITE))
            columns = features.snapshot.completed(part.columns, times=part.times)
            old = frozen.snapshot.completed(part.columns, times=part.times)
            held = columns | {name: old[name] for name in personal_counters(frozen.snapshot.encoder)}
            scores.append([score_rows(bundle, each, len(part)) for each in (columns, held)])
            feeder.send(part)
            if start + WRITE < len(events) and learner.round():
                rounds, features = rounds + 1, None
    print(f"{len(registry.numbers()) - 1} of {rounds} rounds of {round_events:,} events passed the gate.\n")
    return frozen, *np.concatenate(scores, axis=1)


def days(spec_path: Path, run: Path, folder: Path, round_events: int, utc_offset: float) -> None:
    spec = load_spec(spec_path)
    dataset = load_dataset(spec, spec_path.parent)
    trained_until = Run.load(run).snapshot.origin.last_time
    valid, test = (in_order(log.take(log.times > trained_until)) for log in (dataset.valid, dataset.test))
    frozen, *online = replay(run, folder, Events.stack([valid, test]) if len(valid) else test, round_events)
    each_way = (
        score_rows(frozen, frozen.snapshot.completed(test.columns, times=test.times), len(test)),
        *(scores[-len(test) :] for scores in online),
    )
    dates = ((test.times + int(utc_offset / 24 * DAY)) // DAY).astype("datetime64[D]")
    heads = [head for name in ("AUC", "GAUC", "Logloss") for head in (f"{name} frozen", "online", "held")]
    table = []
    for name, rows in [*((day, dates == day) for day in np.unique(dates)), ("All", slice(None))]:
        figures = [Evaluator.of(test.take(rows), spec)(scores[rows]) for scores in each_way]
        cells = [f"{getattr(each, key):.4f}" for key in ("auc", "gauc", "logloss") for each in figures]
        table.append([name, f"{figures[0].rows:,}", *cells])
    print(markdown(["Day", "Rows", *heads], table))


def halves(simulation: Simulation, folder: Path, change=lambda spec: spec):
    """A simulated log's spec, its first half as a data set, and its second half."""
    spec = change(load_spec(simulation.write(folder)))
    read = load_dataset(spec, folder)
    log, half = in_order(Events.stack([read.train.read(), read.valid, read.test])), simulation.rows // 2
    train, valid = log.take(slice(half * 9 // 10)), log.take(slice(half * 9 // 10, half))
    return (
        spec,
        replace(read, train=StoredLog.of([train]), valid=valid, test=None, every_row=StoredLog.of([train, valid])),
        log.take(slice(half, None)),
    )


def train(spec, dataset: Dataset, path: Path) -> None:
    with Trainer(quiet=True) as trainer:
        Recipe(spec, dataset, torch.device("cpu"), trainer).train("cold", quick=True).save(path)


def shift(simulation: Simulation, folder: Path, round_events: int) -> None:
    """What the frozen model loses is measured against the same rows of a twin log with no shift."""
    spec, before, after = halves(simulation, folder / "shifted")
    *_, twin = halves(replace(simulation, shift_at=None), folder / "twin")
    train(spec, before, folder / "run")
    bundle, online, _ = replay(folder / "run", folder, after, round_events)
    frozen, edges = score_rows(bundle, after.columns, len(after)), np.linspace(0, len(after), 5).astype(int)
    table = []
    for rows in [*map(slice, edges, edges[1:]), slice(0, len(after))]:
        cases = (twin, frozen), (after, frozen), (after, online)
        calm, low, now = (Evaluator.of(log.take(rows), spec).gauc(scores[rows]) for log, scores in cases)
        figures = (f"{each:.4f}" for each in (calm, low, now))
        table.append([f"{rows.start:,}-{rows.stop:,}", *figures, f"{(now - low) / (calm - low):.0%}"])
    print(markdown(("Events after the shift", "GAUC frozen, no shift", "frozen", "online", "Won back"), table))


def with_counters(spec: Spec) -> Spec:
    document = spec.model_dump(exclude_defaults=True)
    document["features"]["user"] |= {"clicked": {"history": "item_id"}, "user_rate": {"counter": ["user_id"]}}
    document["features"]["item"] |= {"item_rate": {"counter": ["item_id"]}}
    return Spec.model_validate(document)


def late(simulation: Simulation, folder: Path, round_events: int) -> None:
    """Impressions are sent without their clicks, which follow a median of 20 minutes later, and 1 in 20 after 2.4
    hours. The events' times are the clock. Tastes shift halfway through the feed."""
    spec, before, after = halves(simulation, folder / "data", with_counters)
    train(spec, before, folder / "run")
    store, registry = open_store(folder / "state"), ModelRegistry.create(folder / "models")
    events, step, scores = as_events(after), 100, []
    arrivals = events["time"] + 1e6 * np.random.default_rng(0).lognormal(np.log(1200), 1.2, len(events))
    write_of_click = np.where(events["label"], np.searchsorted(events["time"], arrivals) // step + 1, -1)
    with learning(
        folder / "run", store, registry, Settings(label_window=0, min_events=round_events, keep=1000)
    ) as learner:
        _, frozen = number, bundle = registry.current()
        served = unlearning = LiveFeatures.of(frozen.snapshot, {}, store)
        writer = Writer(store, Feeder(learner).latest)
        for start in range(0, len(events), step):
            if registry.numbers()[-1] != number:
                number, bundle = registry.current()
                served = LiveFeatures.of(bundle.snapshot, {}, store)
            served, unlearning = served.caught_up(store), unlearning.caught_up(store)
            part = events.take(slice(start, start + step))
            sides = (frozen, unlearning), (bundle, served)
            scores.append(
                [
                    score_rows(model, live.snapshot.completed(part.columns, times=part.times), len(part))
                    for model, live in sides
                ]
            )
            writer.record(Events.stack([part.with_facts(label=False), events.take(write_of_click == start // step)]))
            if start % 1000 == 0:
                learner.round()
    each_way = score_rows(frozen, events.columns, len(events)), *np.concatenate(scores, axis=1)
    print(f"{number - 1} versions were published.\n")
    table = []
    for rows in np.array_split(np.arange(len(events)), 8):
        hours = "-".join(f"{(time - events['time'][0]) / DAY * 24:.0f}" for time in events["time"][rows[[0, -1]]])
        figures = [Evaluator.of(events.take(rows), spec)(each[rows]) for each in each_way]
        cells = [f"{each.logloss:.4f}" for each in figures] + [f"{each.calibration:.3f}" for each in figures]
        table.append([hours, *cells])
    others = ("no learner", "online")
    print(markdown(("Hours", "Logloss frozen", *others, "Mean score over click rate, frozen", *others), table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("log", choices=["days", "shift", "late"])
    parser.add_argument("paths", nargs="*", type=Path, help="For days: SPEC RUN")
    parser.add_argument("--round", type=int, default=5000, help="Events from one round to the next")
    parser.add_argument("--utc-offset", type=float, default=0, help="Of the log's days, in hours")
    parser.add_argument("--rows", type=int, default=300_000, help="Of the simulated log; tastes shift halfway")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if options.log == "days":
            days(*options.paths, Path(scratch), options.round, options.utc_offset)
        elif options.log == "late":
            late(Simulation(rows=options.rows, shift_at=0.75), Path(scratch), options.round)
        else:
            shift(Simulation(rows=options.rows, shift_at=0.5), Path(scratch), options.round)
