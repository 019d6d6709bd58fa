"""The deployments, and what they ask of Ray."""

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from coldrank.cluster.front import Front
from coldrank.cluster.scorer import Scorer
from coldrank.cluster.settings import ClusterSettings

# Serve's access log costs time on every call, and would hold the id in a DELETE's path.
LOGGING = {"enable_access_log": False}
_BOTH: dict[str, Any] = {
    "max_ongoing_requests": 1_000_000,  # a front admits requests by their deadlines; Serve's queue would hide them
    "health_check_period_s": 1,  # a dead replica is replaced only once a check has failed
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": LOGGING,
}
# The default router picks at random, and so would often send two parts of a request to one scorer.
_IN_TURN = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
_OWN_LOOP = {"RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1"}  # or a front's threads could not wait on a handle


def application(settings: ClusterSettings) -> serve.Application:
    settings = settings.anchored()
    scorers = serve.deployment(
        num_replicas=settings.scorers // settings.shards,
        ray_actor_options={"num_cpus": settings.threads, "num_gpus": settings.gpu_share()},
        request_router_config=RequestRouterConfig.model_validate({"request_router_class": _IN_TURN}),
        **_BOTH,
    )(Scorer)
    fronts = serve.deployment(
        num_replicas=settings.workers,
        ray_actor_options={"num_cpus": 1, "runtime_env": {"env_vars": _OWN_LOOP}},
        **_BOTH,
    )(serve.ingress()(Front))
    shards = [
        scorers.options(name="Scorer" if shard.count == 1 else f"Shard{shard.number + 1}").bind(settings, shard)
        for shard in settings.each_shard()
    ]
    return fronts.bind(settings, *shards)
