"""The options of `evaluate`, and what it answers without a log. Nothing here needs the `train` extra."""

from typing import Any

from coldrank.bundle.bundle import Bundle
from coldrank.commands.options import DELAY
from coldrank.errors import SpecError
from coldrank.spec.durations import seconds_of


def check_has_log(has_log: bool, replay: bool, by: str | None) -> None:
    if not has_log and (replay or by is not None):
        raise SpecError(f"{'--replay' if replay else '--by'} needs a --log")


def delay_of(bundle: Bundle, replay: bool, delay: str | None) -> float | None:
    """In seconds, from the options `--replay` and `--delay`. None stands for no replay."""
    if not replay:
        if delay is not None:
            raise SpecError("--delay needs --replay")
        return None
    if not bundle.spec.data.time:
        raise SpecError("--replay needs the time of each row, and the bundle's spec has no data.time")
    try:
        return 0.0 if delay in ("0", "0s", "0m") else seconds_of(DELAY if delay is None else delay)
    except ValueError as error:
        raise SpecError(f"--delay: {error}") from error


def held_out_figures(bundle: Bundle) -> dict[str, Any]:
    """What export measured on the test rows, or else on the validation rows."""
    if not bundle.card.quality:
        raise SpecError(f"{bundle.folder.source} was exported without held-out rows, so name a --log")
    split = "test" if "test" in bundle.card.quality else "valid"
    return {"model": bundle.version, "split": split, **bundle.card.quality[split].model_dump()}
