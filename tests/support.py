"""What the tests share: a small simulated data set, and real `coldrank` processes."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import yaml

COLDRANK = [sys.executable, "-m", "coldrank"]
# For tests that export each, which takes seconds. Of the others, FM contains LR and COLD contains the DNN.
OTHER_MODELS = ["two-tower", "fm", "deepfm", "sedeepfm", "din"]


def write_small_log(folder, rows=20_000, users=300, items=1200):
    """A simulated log whose spec uses every kind of feature. Returns the spec's path."""
    from coldrank_training.data.simulate import Simulation

    path = Simulation(rows, users, items).write(folder)
    spec = yaml.safe_load(path.read_text())
    features = spec["features"]
    features["user"] |= {"clicked": {"history": "item_id", "length": 8}, "user_rate": {"counter": ["user_id"]}}
    features["item"] |= {"brand_rate": {"counter": ["brand"]}}
    features["cross"] |= {
        "tab_x_genres": {"combine": ["tab", "genres"]},
        "age_x_price": {"combine": ["age", "price"]},
        "region_x_tab": {"combine": ["region", "tab"]},
        "user_genre_rate": {"counter": ["user_id", "genres"]},
    }
    spec |= {"model": {"embedding_size": 8, "hidden": [32, 16]}, "train": {"epochs": 4, "batch_size": 256}}
    spec["train"]["min_pair_count"] = 5
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


def train_quickly(spec_path, model="cold", spec=None, quick=True):
    """A `Run`, trained in this process."""
    import torch

    from coldrank.spec import load_spec
    from coldrank_training.data.dataset import load_dataset
    from coldrank_training.fitting.recipe import Recipe
    from coldrank_training.fitting.trainer import Trainer

    spec = spec or load_spec(spec_path)
    with Trainer(quiet=True) as trainer:
        recipe = Recipe(spec, load_dataset(spec, spec_path.parent), torch.device("cpu"), trainer)
        return recipe.train(model, quick=quick)


def coldrank(*arguments, env=None, timeout=600, **options):
    """Run the command to its end."""
    command = [*COLDRANK, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=timeout, **options
    )


def invoke(*arguments):
    """Run the command in this process, which saves importing torch again. It has to succeed."""
    from typer.testing import CliRunner

    from coldrank.cli import build

    done = CliRunner().invoke(build(), list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


@contextlib.contextmanager
def serving(*arguments, env=None, command=COLDRANK):
    """`coldrank serve` on a free loopback port. Yields an httpx client, which also has `.process` and `.log()`.

    Unless it is given a `--drain-s`, it stops as soon as it is told to.
    """
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as output:
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments), "--port", "0"],
            stdout=output,
            stderr=output,
            env=os.environ | {"COLDRANK_DRAIN_S": "0"} | (env or {}),
        )
        try:
            deadline = time.monotonic() + 120
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            with httpx.Client(base_url=address[0], timeout=120, trust_env=False) as client:
                assert client.get("/readyz").status_code == 200
                client.process, client.log = process, log.read_text
                yield client
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
