"""The Kubernetes manifests, as far as they can be checked without a cluster."""

import copy
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import typer
import yaml

from coldrank import cli
from coldrank.bundle.registry import ModelRegistry
from coldrank.http.server import _config
from coldrank.http.settings import Settings
from coldrank_training.online.settings import Settings as LearnerSettings
from live_support import eventually
from support import serving

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/kubernetes.md").read_text()
VERSIONS = ("1.31", "1.37")
SECRET = {key: f"secret{at}" for at, key in enumerate(re.findall(r"--from-literal=([\w-]+)=", MANUAL))}


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    """By folder, and then by kind and name, what kustomize makes. `mine` is the manual's overlay."""
    if not shutil.which("kustomize"):
        pytest.skip("kustomize is not installed")
    root = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path_factory.mktemp("deploy") / "kubernetes")
    (root / "mine").mkdir(exist_ok=True)
    (root / "mine/kustomization.yaml").write_text(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])

    def render(name):
        done = subprocess.run(["kustomize", "build", root / name], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout)}

    return {name: render(name) for name in ("base", "cpu", "mine")}


@pytest.fixture(params=["base", "cpu"])
def objects(variants, request):
    return variants[request.param]


def pod(objects, component):
    kind = "StatefulSet" if component == "redis" else "Deployment"
    return objects[kind, f"coldrank-{component}"]["spec"]["template"]


def container(objects, component):
    [only] = pod(objects, component)["spec"]["containers"]
    return only


def started(objects, component):
    """The arguments and variables that the kubelet would start it with, given the manual's Secret."""
    spec, env = container(objects, component), {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], text)  # only earlier variables count

    for entry in spec["env"]:
        if "value" in entry:
            env[entry["name"]] = expand(entry["value"])
        elif not (source := entry["valueFrom"]["secretKeyRef"]).get("optional"):
            assert f"create secret generic {source['name']} " in MANUAL
            env[entry["name"]] = SECRET[source["key"]]
    return [expand(word) for word in spec.get("command", []) + spec["args"]], env


def parsed(objects, component, monkeypatch):
    """What the real command line makes of them."""
    (name, *arguments), env = started(objects, component)
    command = typer.main.get_command(cli.build()).commands[name]
    settings = {"serve": Settings, "learn": LearnerSettings}[name]
    known = {each.envvar for each in command.params} | {f"COLDRANK_{field.upper()}" for field in settings.model_fields}
    named = {entry["name"] for entry in container(objects, component)["env"]}
    assert {variable for variable in named if variable.startswith("COLDRANK_")} <= known
    with monkeypatch.context() as patch:
        for variable, value in env.items():
            patch.setenv(variable, value)
        given = {key: value for key, value in command.make_context(name, arguments).params.items() if value is not None}
        return given | dict(settings(**{key: value for key, value in given.items() if key in settings.model_fields}))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_schemas(variants, version):
    distinct = {yaml.safe_dump(each): each for objects in variants.values() for each in objects.values()}
    for each in distinct.values():
        assert kubernetes_validate.validate(each, version, strict=True) == version
    assert version in MANUAL


@pytest.mark.parametrize(
    "mistake", [{"readynessProbe": {}}, {"ports": [{"containerPort": "http"}]}, {"env": [{"name": "A", "value": 1}]}]
)
def test_the_schemas_catch_a_mistake(variants, mistake):
    objects = copy.deepcopy(variants["base"])
    container(objects, "server").update(mistake)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(objects["Deployment", "coldrank-server"], VERSIONS[-1], strict=True)


def test_only_the_gpu_variant_asks_for_one(variants):
    base, cpu = (container(variants[name], "server") for name in ("base", "cpu"))
    assert base["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert "nvidia" not in yaml.safe_dump(list(variants["cpu"].values()))
    for name, server, device in (("base", base, "cuda"), ("cpu", cpu, "cpu")):
        assert (server["image"], started(variants[name], "server")[1]["COLDRANK_DEVICE"]) == (
            f"coldrank-{device}",
            device,
        )


def test_the_images_are_the_dockerfiles_and_the_overlay_names_them_all(variants):
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    images = {
        name: set(re.findall(r"image: (\S+)", yaml.safe_dump(list(each.values())))) for name, each in variants.items()
    }
    ours = {image.removeprefix("coldrank-") for image in images["base"] | images["cpu"] if "redis" not in image}
    assert ours <= set(re.findall(r"^FROM \S+ AS (\w+)", dockerfile, re.M))
    assert not any(image.startswith("coldrank") for image in images["mine"])
    for component in ("server", "learner"):
        assert f"USER {pod(variants['base'], component)['spec']['securityContext']['runAsUser']}\n" in dockerfile


def test_every_pod_can_write_to_its_volumes_and_the_learner_says_when_it_cannot(objects, tmp_path):
    for component in ("server", "learner", "redis"):
        context = pod(objects, component)["spec"]["securityContext"]
        assert context["fsGroup"] == context["runAsGroup"]
    [waiting] = pod(objects, "learner")["spec"]["initContainers"]
    command = [word.replace("/shared", str(tmp_path / "shared")) for word in waiting["command"]]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, "ignores fsGroup" in refused.stderr) == (1, True)
    (tmp_path / "shared/run").mkdir(parents=True)
    assert subprocess.run(command, timeout=60).returncode == 0


def test_each_selector_finds_its_own_pods(objects):
    def selected(labels):
        components = ("server", "learner", "redis")
        return [each for each in components if labels.items() <= pod(objects, each)["metadata"]["labels"].items()]

    for (kind, name), each in objects.items():
        component = name.partition("-")[2] or "server"
        if selector := each["spec"].get("selector"):
            assert selected(selector.get("matchLabels", selector)) == [component]
        if kind == "Service":
            [port], [target] = each["spec"]["ports"], container(objects, component)["ports"]
            assert (port["targetPort"], port["port"]) == (target["name"], target["containerPort"])


def test_the_server_listens_where_it_is_sought_and_has_time_to_stop(objects, monkeypatch):
    settings, template = Settings(**parsed(objects, "server", monkeypatch)), pod(objects, "server")
    [port] = container(objects, "server")["ports"]
    assert (settings.host, settings.port) == ("0.0.0.0", port["containerPort"])
    assert template["metadata"]["annotations"]["prometheus.io/port"] == str(settings.port)
    config = _config(settings, None)
    assert config.timeout_lame_duck >= 5
    assert (
        config.timeout_lame_duck + config.timeout_graceful_shutdown < template["spec"]["terminationGracePeriodSeconds"]
    )


def test_the_server_and_the_learner_share_their_models_and_state(objects, monkeypatch):
    server, learner = (parsed(objects, component, monkeypatch) for component in ("server", "learner"))
    assert (str(server["bundle"]), server["state"]) == (str(learner["output"]), learner["state"])
    state = urlsplit(server["state"])
    assert objects["Service", state.hostname]["spec"]["ports"][0]["port"] == state.port
    for component in ("server", "learner"):
        spec = pod(objects, component)["spec"]
        assert spec["enableServiceLinks"] is False
        [mount] = (
            each
            for each in container(objects, component)["volumeMounts"]
            if all(Path(learner[path]).is_relative_to(each["mountPath"]) for path in ("run", "output"))
        )
        assert mount.get("readOnly", False) == (component == "server")
        [claim] = (each["persistentVolumeClaim"] for each in spec["volumes"] if each["name"] == mount["name"])
        assert objects["PersistentVolumeClaim", claim["claimName"]]["spec"]["accessModes"] == ["ReadWriteMany"]
    assert f" {learner['run']} " in pod(objects, "learner")["spec"]["initContainers"][0]["command"][-1]


@pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")
def test_the_pods_commands_run_and_pass_their_probes(variants, bundle_path, tmp_path):
    objects = variants["cpu"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    moves = {
        "coldrank-redis": "127.0.0.1",
        "0.0.0.0": "127.0.0.1",
        "6379": port,
        "/data": tmp_path,
        "/shared": tmp_path,
    }

    def here(text):
        return re.sub("|".join(map(re.escape, moves)), lambda found: str(moves[found[0]]), text)

    def redis_is_ready():
        probe = map(here, container(objects, "redis")["readinessProbe"]["exec"]["command"])
        return subprocess.run(list(probe), env=os.environ | redis_env, capture_output=True).returncode == 0

    (redis_command, redis_env), ((_, *arguments), env) = started(objects, "redis"), started(objects, "server")
    ModelRegistry.create(Path(here(arguments[0]))).publish(bundle_path)
    assert not redis_is_ready()
    with subprocess.Popen([*map(here, redis_command), "--bind", "127.0.0.1"]) as redis:
        try:
            eventually(lambda: redis.poll() is not None or redis_is_ready())
            for name, value in {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}.items():
                ask = ["redis-cli", "-p", str(port), "config", "get", name]
                assert subprocess.check_output(ask, env=os.environ | redis_env, text=True).split() == [name, value]
            env = {name: here(value) for name, value in env.items()}
            with serving(*map(here, arguments), "--drain-s", 0, env=env) as client:
                write = {
                    "json": {"items": [{"item_id": "new"}]},
                    "headers": {"authorization": f"Bearer {SECRET['token']}"},
                }
                assert client.put("/items", **write).json() == {"written": 1}
                redis.kill()  # an outage of Redis must not take the servers out of the Service
                server = container(objects, "server")
                probes = [server[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
                assert {probe["port"] for probe in probes} == {server["ports"][0]["name"]}
                scraped = pod(objects, "server")["metadata"]["annotations"]["prometheus.io/path"]
                for path in (scraped, *(probe["path"] for probe in probes)):
                    assert client.get(path).status_code == 200
        finally:
            redis.kill()
