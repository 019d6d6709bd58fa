"""Commands that go wrong say so once, and the small commands."""

import json
import socket
from importlib.metadata import version

import pytest

from coldrank import Ranker
from support import coldrank


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("train nowhere.yaml -o run", "cannot read the spec"),
        ("train {spec} --model bert -o run", "choose from cold"),
        ("train {spec} --data . -o run", "users.parquet"),
        ("train {spec} -o {bundle}", "no part of a run"),
        ("export {bundle} -o bundle", "is a coldrank bundle, not a run"),
        ("evaluate nowhere", "does not exist"),
        ("serve {bundle} --workers 0", "workers"),
        ("serve {bundle} --port {taken}", "cannot listen"),
    ],
)
@pytest.mark.slow
def test_one_message_and_a_failing_status(arguments, says, spec_path, bundle_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        places = {"spec": spec_path, "bundle": bundle_path, "taken": taken.getsockname()[1]}
        result = coldrank(*(word.format(**places) for word in arguments.split()), cwd=tmp_path)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert says in line
    assert not list(tmp_path.iterdir())


def test_version():
    result = coldrank("--version")
    assert (result.returncode, result.stdout) == (0, f"coldrank {version('coldrank')}\n")


def test_score_keeps_replies_in_step_with_requests(bundle_path, tmp_path):
    good = {"user": {"user_id": 4}, "items": [3, "é", 9], "top_k": 2}
    lines = [json.dumps(good, ensure_ascii=False), "", '{"items": [null]}', json.dumps(good)]
    (tmp_path / "requests.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = coldrank("score", bundle_path, tmp_path / "requests.jsonl")
    first, bad, last = map(json.loads, result.stdout.splitlines())
    with Ranker(bundle_path) as ranker:
        assert first["scores"] == last["scores"] == pytest.approx(ranker.score(**good).scores.tolist())
    assert (bad["line"], bad["field"], result.returncode) == (3, "items[0]", 1)
    assert coldrank("score", bundle_path, input=lines[-1]).returncode == 0


@pytest.mark.slow
def test_doctor(bundle_path, tmp_path):
    healthy = coldrank("doctor", bundle_path)
    assert healthy.returncode == 0
    assert "in fp16, scored with engine" in healthy.stdout
    assert all(word in healthy.stdout for word in ("matplotlib", "[cluster]"))
    broken = coldrank("doctor", tmp_path)
    assert broken.returncode == 1
    assert "FAULT" in broken.stdout
