"""One query over many replicas. The checks that need a running Ray are in `*_checks.py`, which this runs."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coldrank.cluster import build
from coldrank.cluster.parts import join, part, pieces, shortlist
from coldrank.engines.base import Query, Scored
from coldrank.errors import SpecError
from shard_support import sharded_model
from support import coldrank

# Only loopback, and no process outlives the first one.
SEALED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run_sealed(name, cache, tmp_path):
    """Each file of checks starts one Ray. Sealed, since Ray's replicas listen on every interface."""
    if not shutil.which("unshare") or subprocess.run([*SEALED, "true"], capture_output=True).returncode:
        pytest.skip("`unshare` cannot make a network namespace here")
    checks = Path(__file__).with_name(name)
    command = [*SEALED, sys.executable, "-m", "pytest", checks, "--basetemp", tmp_path, "-x", "--durations=8"]
    env = os.environ | {"COLDRANK_TEST_CACHE": str(cache), "PYTEST_ADDOPTS": "-p no:cacheprovider"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@pytest.mark.slow
def test_on_a_real_ray(bundle_of, tmp_path):
    bundle_of("two-tower")
    run_sealed("cluster_checks.py", bundle_of("cold").parent, tmp_path)


@pytest.mark.slow
def test_shards_on_a_real_ray(built, tmp_path):
    run_sealed("shard_checks.py", sharded_model(built).parent, tmp_path)


@pytest.mark.parametrize(
    ("count", "sizes"), [(1, [1]), (199, [199]), (200, [100, 100]), (302, [100, 101, 101]), (900, [300] * 3)]
)
def test_parts_are_even_and_worth_sending(count, sizes):
    assert [len(piece) for piece in pieces(count, 3, 100)] == sizes


@given(
    st.lists(st.tuples(st.sampled_from([0.25, 0.5, 1]), st.sampled_from([0, 1, 2])), min_size=1, max_size=30),
    st.integers(1, 6),
    st.integers(1, 35),
    st.booleans(),
)
def test_the_parts_shortlists_hold_the_best_of_the_whole(candidates, replicas, top_k, bidding):
    scores, bids = np.array(candidates, np.float64).T
    query = Query({}, np.arange(len(scores)), top_k=top_k, bids=bids if bidding else None)
    slices = pieces(len(scores), replicas, 1)
    parts = [part(query, piece) for piece in slices]
    joined = join(slices, [shortlist(each, Scored(scores[each.rows])) for each in parts])
    best = sorted(range(len(scores)), key=lambda at: -scores[at] * (bids[at] if bidding else 1))[:top_k]
    assert set(best) <= set(joined.positions.tolist())
    assert len(joined.positions) <= replicas * top_k
    assert joined.scores.tolist() == scores[joined.positions].tolist()


def test_a_shortlist_does_not_hide_a_broken_score():
    scored = shortlist(Query({}, np.arange(3), top_k=1), Scored(np.array([0.5, np.nan, 0.1])))
    assert np.isnan(scored.scores).any()


def test_help_does_not_import_ray():
    done = coldrank("cluster", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--replicas" in done.stdout
    assert ("coldrank.cluster" in imported, "ray" in imported) == (True, False)


def test_without_ray_the_extra_is_named(bundle_path):
    code = "import sys; sys.modules['ray'] = None; from coldrank.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "cluster", bundle_path], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert (done.returncode, "[cluster] extra" in line) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [("nowhere", "does not exist"), ("{bundle} --route ads", "--route"), ("{bundle}", "cannot listen")],
)
def test_a_mistake_is_named_before_ray_starts(bundle_path, arguments, says):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = coldrank("cluster", *arguments.format(bundle=bundle_path).split(), "--port", taken.getsockname()[1])
    [line] = done.stderr.splitlines()
    assert (done.returncode, says in line) == (1, True)


@pytest.mark.parametrize("name", ["port", "replica"])
def test_the_builder_refuses_what_it_would_not_use(name):
    with pytest.raises(SpecError, match=f"^{name}: "):
        build({"bundle": "/models", name: 2})
