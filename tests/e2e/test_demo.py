import json
import re
import shlex
import subprocess
import sys

import duckdb
import numpy as np
import pytest

from coldrank.errors import StoreError
from coldrank_training.commands.demo import run_demo
from coldrank_training.data.simulate import PLANTED_CROSSES, Simulation
from coldrank_training.run import Run
from support import coldrank, serving


def test_the_simulated_log_has_trends_and_repeats_only_when_asked(tmp_path):
    def measure(**options):
        """The share of repeats; what the last view's click adds; how much brands' click rates move by the day."""
        Simulation(rows=20_000, users=200, items=1200, **options).write(tmp_path)
        log = f"select *, ntile(14) over (order by time) as day from '{tmp_path}/log-000.parquet'"
        query = f"""
            with log as ({log}),
            repeats as (select *, lag(click) over (partition by user_id, item_id order by time) as before from log),
            rates as (select brand, day, avg(true_score) as rate
                      from log join '{tmp_path}/items.parquet' using (item_id) group by all)
            select avg((before is not null)::int), avg(click) filter (before = 1) - avg(click) filter (before = 0),
                   (select avg(spread) from (select stddev(rate) as spread from rates group by brand))
            from repeats
        """
        return np.array(duckdb.sql(query).fetchall()[0])

    plain, changing = measure(), measure(trends_and_repeats=True)
    assert list(changing > 1.5 * plain) == [True, True, True], (plain, changing)


@pytest.mark.slow
def test_the_demo_finds_what_was_planted_and_ends_with_a_table_and_a_request_that_works(tmp_path, run_path):
    Run.load(run_path).save(tmp_path / "cold-run")  # an earlier demo's
    (tmp_path / "notes.txt").write_text("mine")
    done = coldrank("demo", "-o", tmp_path)
    assert done.returncode == 0, done.stderr

    names = {"cold", "cold-run", "two-tower", "two-tower-run", "simulated", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    gates = json.loads((tmp_path / "cold-run" / "selection.json").read_text())["gates"]
    planted = (*PLANTED_CROSSES, "brand_trend", "met_before")
    assert min(gates[name] for name in planted) > max(gate for name, gate in gates.items() if "noise" in name)
    cold, tower = (Run.load(tmp_path / f"{name}-run") for name in ("cold", "two-tower"))
    assert cold.summary.teacher is not None
    assert cold.summary.teacher_quality == tower.summary.teacher_quality
    assert {"item_trend", "brand_trend"} <= set(tower.snapshot.encoder.features)

    lines = {words[0]: words[1:] for line in done.stdout.splitlines() if (words := line.split())}
    assert done.stdout.count("RT p99") == 1
    for name, run in (("cold", cold), ("two-tower", tower)):
        gauc, auc, qps, p50, p99 = (float(figure.replace(",", "")) for figure in lines[name])
        measured = run.summary.quality["test"]
        assert (gauc, auc) == pytest.approx((measured.gauc, measured.auc), abs=0.002)
        assert qps > 0
        assert 0 < p50 <= p99

    serve, curl, answer = re.findall(r"^  (.+)", done.stdout.partition("Start a server")[2], re.M)
    program, _, bundle = shlex.split(serve)
    with serving(bundle, "--drain-s", 0, command=[program]) as client:
        reply = client.post("/score", content=shlex.split(curl)[-1]).json()
    assert reply["items"] == json.loads(answer.removeprefix("# "))["items"]


@pytest.mark.parametrize("name", ["cold", "two-tower-run", "simulated"])
def test_the_demo_stops_at_once_at_a_folder_that_is_not_its_own(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "notes.txt").write_text("mine")
    with pytest.raises(StoreError, match=r"notes\.txt"):
        run_demo(Simulation(), tmp_path, load_test=False)
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted([name, "notes.txt"])


def test_without_locust_the_demo_says_so_before_it_trains(tmp_path):
    script = "import sys; sys.modules['locust'] = None; from coldrank.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "[load]" in done.stderr
    assert "--no-load-test" in done.stderr
    assert not list(tmp_path.iterdir())
