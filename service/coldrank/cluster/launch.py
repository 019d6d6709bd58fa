"""Starting or joining Ray, and running the application until a signal comes."""

import logging.config
import os
import secrets
import signal
import socket
import sys
import threading
from contextlib import ExitStack
from importlib.util import find_spec

from coldrank.bundle.bundle import Bundle
from coldrank.bundle.registry import ModelRegistry, local_bundle
from coldrank.cluster.settings import ClusterSettings
from coldrank.errors import ColdrankError, SpecError
from coldrank.http.address import listen, url
from coldrank.http.logs import LOGGING
from coldrank.live.opening import open_store

log = logging.getLogger("coldrank")
_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 1 << 29  # only large parts pass through it; Ray's default is 30% of the memory
# Ray reads these when it is imported, and its processes inherit them.
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name it holds on Linux too: the node's address is loopback, and not that of the route to a public host.
_ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def launch(settings: ClusterSettings, address: str | None, route: str) -> None:
    """`address` is that of a running Ray cluster. Without one, a Ray of our own ends with this call."""
    if find_spec("ray") is None:
        raise ColdrankError("this command needs ray; install coldrank with its [cluster] extra")
    logging.config.dictConfig(LOGGING)
    _check(settings, route)
    os.environ.update(_NO_REPORTS)
    with ExitStack() as stack:
        port = settings.port if address and settings.port else _free_port(settings, stack)
        _join(address, stack) if address else _start(settings, stack)
        from ray import serve
        from ray.serve.exceptions import RayServeException

        from coldrank.cluster import application

        for stop in (signal.SIGINT, signal.SIGTERM):  # after Ray has set its own, which would not let requests finish
            signal.signal(stop, lambda *_: sys.exit(0))
        name = f"coldrank{route.rstrip('/').replace('/', '-')}"
        origin = url(settings.host, port)
        try:
            if address and serve.status().proxies:
                origin = "Serve's own address, and not --host and --port, under "
            else:
                serve.start(http_options={"host": settings.host, "port": port}, logging_config=application.LOGGING)
            stack.callback(serve.delete, name)  # `serve.shutdown` would drop the open connections
            serve.run(application.application(settings), name=name, route_prefix=route)
        except (RayServeException, RuntimeError) as error:
            raise ColdrankError(f"the application did not start: {str(error).strip().splitlines()[-1]}") from error
        log.info("Serving at %s%s with %d scorers", origin, route, settings.scorers)
        threading.Event().wait()


def _check(settings: ClusterSettings, route: str) -> None:
    """What would otherwise fail only after Ray has started, and in another process."""
    if not route.startswith("/") or (route != "/" and route.endswith("/")):
        raise SpecError(f"--route: expected a path such as / or /ads, got {route!r}")
    if settings.state is not None:
        open_store(settings.state)
    if not ModelRegistry.is_at(settings.bundle) and not (settings.state and ModelRegistry.is_free(settings.bundle)):
        Bundle(local_bundle(settings.bundle))


def _free_port(settings: ClusterSettings, stack: ExitStack) -> int:
    with listen(settings.host, settings.port) as listener:
        if settings.port:
            return settings.port
        # Held without listening, or one of Ray's many sockets may take it first. Serve's proxy can share it.
        held = stack.enter_context(socket.socket(listener.family))
    held.bind((settings.host, 0))
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return int(held.getsockname()[1])


def _start(settings: ClusterSettings, stack: ExitStack) -> None:
    # Even with usage reports off, Ray asks the clouds' metadata services where it is, and has no switch for that.
    # So its HTTP proxy is a port that we hold and do not listen on, and those requests fail on this machine.
    dead_end = stack.enter_context(socket.socket())
    dead_end.bind((_LOOPBACK, 0))
    proxy = f"http://{_LOOPBACK}:{dead_end.getsockname()[1]}"
    for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": f"{_LOOPBACK},localhost,::1"}.items():
        os.environ[name] = os.environ[name.upper()] = value
    # Each Serve replica opens a gRPC port on every interface, also with no switch. Only the token guards that.
    os.environ.update(_ONE_MACHINE, RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any busy process starves a replica
    import ray

    stack.callback(ray.shutdown)
    cpus = settings.scorers * settings.threads + settings.workers  # Ray's count only places replicas
    ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
    wanted, found = settings.scorers * settings.gpu_share(), ray.cluster_resources().get("GPU", 0)
    if wanted > found:
        raise SpecError(f"the scorers need {wanted:g} GPUs and there are {found:g}; change --gpus or --device")
    log.info("Started Ray at %s", ray.get_runtime_context().gcs_address)


def _join(address: str, stack: ExitStack) -> None:
    if address.rpartition(":")[0] in (_LOOPBACK, "localhost", "[::1]"):
        os.environ.update(_ONE_MACHINE)
    import ray
    from ray.exceptions import AuthenticationError

    stack.callback(ray.shutdown)
    try:
        ray.init(address)
    except (AuthenticationError, ConnectionError, ValueError) as error:
        raise ColdrankError(f"cannot join Ray at {address}: {error}") from error
