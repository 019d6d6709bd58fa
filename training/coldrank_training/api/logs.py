"""`coldrank evaluate` and `coldrank score --log`, as functions."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import local_bundle
from coldrank.extras import require
from coldrank_training.api.frames import AnyPath, Rows, as_files
from coldrank_training.evaluation.options import check_has_log, delay_of, held_out_figures


def _opened(bundle: AnyPath | Bundle) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else Bundle(local_bundle(Path(bundle)))


def evaluate(
    bundle: AnyPath | Bundle,
    log: Rows | None = None,
    *,
    by: str | None = None,
    replay: bool = False,
    delay: str | None = None,
) -> dict[str, Any]:
    """What `coldrank evaluate --json` prints. Its warnings are issued as Python's too."""
    check_has_log(log is not None, replay, by)
    opened = _opened(bundle)
    delay_seconds = delay_of(opened, replay, delay)
    if log is None:
        return held_out_figures(opened)
    require("train", "coldrank.evaluate", "duckdb")
    from coldrank_training.evaluate import measure

    with as_files({"log": log}) as paths:
        found = measure(opened, paths["log"], delay_seconds, by)
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)
    return found.document()


def score_log(
    bundle: AnyPath | Bundle,
    log: Rows,
    output: AnyPath | None = None,
    *,
    keep: str | Sequence[str] = (),
    replay: bool = False,
    delay: str | None = None,
) -> pa.Table | None:
    """A score for each row of a log, in its order, beside its ids and the columns in `keep`.

    With an `output`, they go to that Parquet file, and need not fit in memory. Otherwise they are returned.
    """
    require("train", "scoring a log", "duckdb")
    from coldrank_training.score_log import scored_table, write_scores

    opened, keep = _opened(bundle), [keep] if isinstance(keep, str) else keep
    delay_seconds = delay_of(opened, replay, delay)
    with as_files({"log": log}) as paths:
        if output is not None:
            write_scores(opened, paths["log"], Path(output), keep, delay_seconds)
            return None
        with scored_table(opened, paths["log"], keep, delay_seconds) as batches:
            return batches.read_all()
