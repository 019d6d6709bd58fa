"""`coldrank learn`."""

import logging.config
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from coldrank import garbage
from coldrank.commands.options import with_options
from coldrank_training.online.settings import Settings


@with_options(Settings)
def learn(
    run: Annotated[Path, typer.Argument(help="What `coldrank train` or `coldrank select` wrote.")],
    state: Annotated[
        str, typer.Option(envvar="COLDRANK_STATE", help="The server's --state: a folder or a redis:// URL.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The MODELS folder to publish to.")],
    log: Annotated[str | None, typer.Option(metavar="FILE", help="Replay this log as feedback, then stop.")] = None,
    **options: Any,
) -> None:
    """Learn from a server's feedback, and publish better models.

    A new version is published only if it beats the served one on events that neither has learned. The learner runs
    until it is stopped, and is safe to kill at any moment.
    """
    from coldrank.bundle.registry import ModelRegistry
    from coldrank.http.logs import LOGGING
    from coldrank.live.opening import open_store

    settings = Settings(**options)
    if log is not None:  # a log's labels are final
        settings = settings.model_copy(update={"label_window": 0})
    logging.config.dictConfig(LOGGING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if log is None else 128 + signal.SIGTERM))
    store, registry = open_store(state), ModelRegistry.create(output)
    import torch

    from coldrank_training.online.follow import follow, replay
    from coldrank_training.online.learner import learning

    garbage.settle()
    torch.set_num_threads(1)  # batches are small, and the server needs the other cores
    start = partial(learning, run, store, registry, settings)
    if log is None:
        follow(start, store)
    else:
        with start() as learner:
            replay(learner, log)
