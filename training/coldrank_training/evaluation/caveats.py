"""Why the figures for a log may not say how good a model is."""

from pathlib import Path

from coldrank.bundle.snapshot import FeatureSnapshot
from coldrank.features.values import is_missing
from coldrank.kinds import kind_of
from coldrank_training.data.log import StoredLog
from coldrank_training.data.paths import find_files


def caveats(snapshot: FeatureSnapshot, log: StoredLog, pattern: str) -> list[str]:
    """`log` is what the files of `pattern` hold, joined on the model's tables. Vectors stay in those tables."""
    spec, origin, stored = snapshot.spec, snapshot.origin, snapshot.users.columns | snapshot.items.columns
    vectors = (name for name, column in spec.columns().items() if kind_of(column).raw_form == "vector")
    in_tables = {name for name in vectors if name in stored and not is_missing(stored[name]).all()}
    empty, early = [name for name in spec.columns() if name not in in_tables], 0
    for part in log:
        empty = [name for name in empty if is_missing(part.columns[name]).all()]
        if part.times is not None and origin.last_time is not None:
            early += int((part.times[part.views] <= origin.last_time).sum())
    found = [
        f"the column {name!r} has no value on any row, so the model scored without it"
        for name in empty
        if not (name in origin.gaps and origin.gaps[name].missing == 1)
    ]
    flattering = "The model may have learned from those rows, which flatters every figure"
    if spec.data.time and origin.last_time is not None:
        if early:
            found.append(f"{early:,} of the {log.views:,} rows are no later than the last training row. {flattering}")
    else:
        trained = [Path(path).name for path in (*spec.data.train_paths, spec.data.valid) if path]
        files = find_files(Path(), pattern)
        if any(path.match(name) for file in files for path in (file, *file.parents) for name in trained if name):
            found.append(f"{pattern} is named like the training log. {flattering}")
    return found
