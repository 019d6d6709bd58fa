"""The Compose files and the images' commands, as far as they can be checked without a Docker engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest
import typer

from coldrank import cli
from coldrank.bundle.bundle import Bundle
from coldrank.bundle.folder import Folder
from coldrank.http.settings import Settings
from coldrank.live.opening import open_store
from coldrank_training.run import RUN
from live_support import RedisServer, write
from support import serving

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    """`services(*overrides, **variables)` is what Compose makes of the files, with every profile on."""
    for program in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(program[0]) and subprocess.run([*program, "version"], capture_output=True).returncode == 0:
            break
    else:
        pytest.skip("neither `docker compose` nor `docker-compose` is installed")

    def resolve(*overrides, **variables):
        files = ["compose.yaml", *(f"docker/compose.{name}.yaml" for name in overrides)]
        options = [*(f"--file={file}" for file in files), "--profile=*", f"--env-file={os.devnull}"]
        clean = {name: value for name, value in os.environ.items() if not name.startswith("COLDRANK_")}
        command = [*program, *options, "config", "--format=json"]
        done = subprocess.run(command, cwd=ROOT, env=clean | variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["services"]

    return resolve


def mounts(service):
    return {volume["target"]: volume["source"] for volume in service["volumes"]}


def test_by_default_a_gpu_serves_the_demo_bundle(services):
    found = services()
    server = found["server"]
    assert {name for name, service in found.items() if "profiles" not in service} == {"demo", "server"}
    assert server["build"]["target"] == "cuda"
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert server["depends_on"]["demo"]["condition"] == "service_completed_successfully"
    assert mounts(server)[server["environment"]["COLDRANK_BUNDLE"]] == mounts(found["demo"])["/bundle"]
    assert int(server["stop_grace_period"].removesuffix("s")) > 25
    assert {port["host_ip"] for service in found.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_a_mounted_bundle_is_read_only_and_out_of_the_demos_reach(services, tmp_path):
    found = services(COLDRANK_BUNDLE=str(tmp_path), COLDRANK_PORT="9000")
    for name in ("server", "locust"):
        [mount] = (each for each in found[name]["volumes"] if each["target"] == "/bundle")
        assert (mount["source"], mount["read_only"]) == (str(tmp_path), True)
    assert str(tmp_path) not in mounts(found["demo"]).values()
    assert found["demo"]["environment"]["MOUNTED"]
    port = found["server"]["ports"][0]
    assert (port["published"], str(port["target"])) == ("9000", found["server"]["environment"]["COLDRANK_PORT"])


def test_the_overrides(services):
    for name in ("server", "live", "replica"):
        cpu, torch = services("cpu")[name], services("torch")[name]
        assert (cpu["build"]["target"], "deploy" in cpu) == ("cpu", False)
        assert (torch["build"]["target"], "deploy" in torch) == ("torch", True)
    mps = services("mps", MPS_UID="1234")["server"]
    assert (mps["ipc"], mps["user"]) == ("host", "1234")
    assert set(mounts(mps)) >= {"/bundle", mps["environment"]["CUDA_MPS_PIPE_DIRECTORY"]}


def test_every_target_exists_and_ends_as_a_plain_user(services):
    stages = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S))
    for overrides in ([], ["cpu"], ["torch"]):
        for service in services(*overrides).values():
            if "build" in service:
                assert re.findall(r"^USER (\w+)", stages[service["build"]["target"]], re.M) == ["10001"]


def test_the_services_use_real_flags_and_settings(services):
    found = services()
    name, *arguments = found["learner"]["command"]
    declared = {flag for each in typer.main.get_command(cli.build()).commands[name].params for flag in each.opts}
    assert {argument for argument in arguments if argument.startswith("-")} <= declared
    used = {*re.findall(r"COLDRANK_\w+", DOCKERFILE), *found["live"]["environment"]}
    assert used <= {f"COLDRANK_{setting.upper()}" for setting in Settings.model_fields}
    assert mounts(found["live"]).items() <= mounts(found["learner"]).items()


def test_the_redis_profile_has_a_redis_that_is_fit(services, tmp_path):
    found = services()
    redis, replica = found["redis"], found["replica"]
    assert (redis["profiles"], "ports" in redis, set(mounts(redis))) == (["redis"], False, {"/data"})
    assert (replica["environment"]["COLDRANK_STATE"], replica["scale"]) == ("redis://redis", 2)
    unfit = ["--appendonly", "no", "--appendfsync", "no"]  # for the service's own options to overrule
    with RedisServer(tmp_path, *unfit, *redis["command"][1:]) as server:
        assert (write(open_store(server.url)), server.client.config_get("appendfsync")) == (
            1,
            {"appendfsync": "always"},
        )


def test_the_health_check_tells_a_server_from_none(bundle_path):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK.*?CMD (\[.*?\])\n", DOCKERFILE, re.S)[1])

    def status(port):
        environment = os.environ | {"COLDRANK_PORT": str(port)}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True).returncode

    with serving(env={"COLDRANK_BUNDLE": str(bundle_path), "COLDRANK_DEVICE": "cpu"}) as http:
        assert status(http.base_url.port) == 0
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert status(silent.getsockname()[1]) == 1


def demo_step(folder, bundle, mounted=""):
    """As Compose runs it, from a checkout that has lost its modes and gained CRLF. `coldrank` is found in `folder`."""
    script = folder / "demo_bundle.py"
    script.write_bytes((ROOT / "docker/demo_bundle.py").read_bytes().replace(b"\n", b"\r\n"))
    env = {"MOUNTED": mounted, "PATH": f"{folder}:{os.defpath}"}
    return subprocess.run([sys.executable, script, bundle, folder / "run"], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("reason", ["mounted", "built"])
def test_the_demo_is_not_built_when_there_is_a_bundle(tmp_path, bundle_path, reason):
    done = demo_step(tmp_path, *((tmp_path / "bundle", "./mine") if reason == "mounted" else (bundle_path, "")))
    assert (done.returncode, [file.name for file in tmp_path.iterdir()]) == (0, ["demo_bundle.py"])
    assert "not built" in done.stdout


def test_the_demo_step_leaves_a_whole_bundle_and_run_or_else_fails(services, tmp_path, bundle_path, run_path):
    assert services()["demo"]["entrypoint"][:2] == ["python", "/opt/coldrank/demo_bundle.py"]
    command, bundle = tmp_path / "coldrank", tmp_path / "bundle"
    bundle.mkdir()
    command.write_text("#!/bin/sh\nexit 3")
    command.chmod(0o755)
    assert (demo_step(tmp_path, bundle).returncode, list(bundle.iterdir())) == (3, [])
    command.write_text(f'#!/bin/sh\ncp -R "{bundle_path}" "$4/cold" && cp -R "{run_path}" "$4/cold-run"')
    assert demo_step(tmp_path, bundle).returncode == 0
    assert Bundle(bundle).version == Bundle(bundle_path).version
    assert Folder(tmp_path / "run", RUN).id == Folder(run_path, RUN).id


def test_what_runs_for_long_comes_back_after_a_reboot(services):
    restarts = {name: service.get("restart") for name, service in services().items()}
    assert {name for name, policy in restarts.items() if policy != "unless-stopped"} == {"demo", "locust"}


def steps(stage):
    """All the instructions of a stage, from the first of its base."""
    base, body = re.search(rf"^FROM (\S+) AS {stage}\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S).groups()
    own = [line for line in body.replace("\\\n", "").splitlines() if line and not line.startswith("#")]
    return own if ":" in base else steps(base) + own


@pytest.mark.parametrize("target", ["cuda", "cpu", "torch", "load", "train"])
def test_no_dependency_is_installed_after_the_source_and_each_file_is_there(target, tmp_path):
    script = [sys.executable, ROOT / "docker/requirements.py", ROOT / "pyproject.toml", tmp_path]
    subprocess.run(script, check=True)
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    copied, has_source = set(), False
    for step in steps(target):
        *words, _ = step.split()
        if words[0] == "RUN":
            assert not has_source
            assert set(re.findall(r"/requirements/(\S+)", step)) <= copied
        elif "--from=package" in words:
            has_source = True
        elif "--from=requirements" in words:
            assert "coldrank" not in (tmp_path / Path(words[-1]).name).read_text()
            copied.add(Path(words[-1]).name)
        elif words[0] == "COPY":
            assert (ROOT / words[-1]).is_file()
            assert any(fnmatch(words[-1], pattern) for pattern in allowed)
            copied.add(Path(words[-1]).name)
    assert has_source


def test_any_user_can_enter_the_folder_that_workers_start_in():
    """A worker changes to its parent's folder as it starts, and under MPS it is not the image's user."""
    [folder] = [step.split()[1] for step in steps("cuda") if step.startswith("WORKDIR")]
    assert re.search(rf"install -d -m 755 [^&]*{folder}\b", " ".join(steps("cuda")))
