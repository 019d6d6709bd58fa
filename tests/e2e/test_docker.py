"""The Compose files and the images' commands, as far as they can be checked without a Docker engine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from coldrank import cli
from coldrank.http.settings import Settings
from coldrank.live.opening import open_store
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


@pytest.mark.parametrize("reason", ["mounted", "built"])
def test_the_demo_is_not_built_when_there_is_a_bundle(tmp_path, bundle_path, reason):
    bundle, mounted = (tmp_path, "./mine") if reason == "mounted" else (bundle_path, "")
    command = [shutil.which("sh"), ROOT / "docker/demo-bundle.sh", bundle, tmp_path]
    done = subprocess.run(command, env={"MOUNTED": mounted, "PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (0, [])
    assert "not built" in done.stdout
