"""The stages of training that the progress bar names, each with its usual cost."""

from coldrank.spec import Spec
from coldrank_training.progress_bar import Stage

READING = Stage("Reading the log")
FIRST_FIT = Stage("Fitting", fits=1)
SEARCH = Stage("Searching for the L2 strength", fits=2)
TEACHER = Stage("Training the teacher", fits=3, parallel=True)
DISTILLING = Stage("Distilling", fits=0.5, seconds=5)
WARM_START = Stage("Learning the new rows", fits=0.1, seconds=3)
MEASURING = Stage("Measuring", fits=0.1, seconds=2)
REFITTING = Stage("Refitting", fits=0.1, seconds=1)
WRITING = Stage("Writing the run", seconds=3)

CHECKING = Stage("Timing the smallest model", seconds=20)
CONFIRMING = Stage("Timing the model under load", seconds=35)
GATES = Stage("Ranking the features", fits=1, seconds=5, parallel=True)
SHRINKING = Stage("Looking for a model within the budget", fits=3, seconds=120)
OTHERS = Stage("Training the models to compare with", fits=5, seconds=10, parallel=True)
TABLE = Stage("Timing the models to compare with", seconds=60)


def of_recipe(spec: Spec, *, quick: bool = False) -> list[Stage]:
    searches, teaches = not quick and spec.train.l2 is None, not quick and spec.is_taught
    return [FIRST_FIT, *[SEARCH] * searches, *[TEACHER, DISTILLING] * teaches, MEASURING]


def of_training(spec: Spec, *, quick: bool, is_warm: bool) -> list[Stage]:
    return [*([WARM_START, MEASURING] if is_warm else of_recipe(spec, quick=quick)), REFITTING]


def of_selection(spec: Spec) -> list[Stage]:
    return [READING, CHECKING, *of_recipe(spec), REFITTING, CONFIRMING, GATES, OTHERS, TABLE, WRITING]
