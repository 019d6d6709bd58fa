import json
import subprocess
import sys

import pytest

from coldrank.errors import StoreError
from coldrank_training.commands.demo import run_demo
from coldrank_training.data.simulate import PLANTED_CROSSES, Simulation
from coldrank_training.run import Run


@pytest.mark.slow
def test_the_demo_replaces_its_own_output_and_finds_the_planted_crosses(tmp_path, capsys, run_path):
    Run.load(run_path).save(tmp_path / "cold-run")
    (tmp_path / "notes.txt").write_text("mine")
    run_demo(Simulation(rows=16_000, users=100, items=200), tmp_path, load_test=True)

    names = {"cold", "cold-run", "two-tower", "two-tower-run", "simulated", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    gates = json.loads((tmp_path / "cold-run" / "selection.json").read_text())["gates"]
    assert min(gates[name] for name in PLANTED_CROSSES) > max(gate for name, gate in gates.items() if "noise" in name)
    cold, tower = (Run.load(tmp_path / f"{name}-run").summary for name in ("cold", "two-tower"))
    assert cold.teacher is not None
    assert cold.teacher_quality == tower.teacher_quality

    said = capsys.readouterr().out
    assert said.count('"scores"') == 2
    lines = {
        words[0]: words[1:] for line in said.rpartition("simulated log")[2].splitlines() if (words := line.split())
    }
    for name, summary in (("cold", cold), ("two-tower", tower)):
        gauc, qps, p50, p99 = (float(figure.replace(",", "")) for figure in lines[name])
        assert gauc == pytest.approx(summary.quality["test"].gauc, abs=0.002)
        assert qps > 0
        assert 0 < p50 <= p99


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
