"""The report's sections on usable QPS."""

import json
from functools import partial

import numpy as np
import peer_servers
from peers.flat import FlatModel
from reference import build
from rig import CORES, MEASURED, SETTINGS, Rig, cells, engine_of, ratio

from coldrank import Ranker
from coldrank.bench.locust import run_locust
from coldrank.bench.measure import Measurement, Target
from coldrank.bench.requests import draw_requests
from coldrank.bench.tables import markdown
from coldrank.errors import ColdrankError
from coldrank.request import ScoreRequest

_OURS, _PLAIN, _MLSERVER = "coldrank, ids", "(a) FastAPI + ONNX Runtime, rows", "(b) MLServer, tensors"
_OPENVINO = "(c) OpenVINO behind our front, ids"
# We and OpenVINO run the fp16 export, and OpenVINO computes in bf16 where it can.
_TOLERANCE = {_OURS: 5e-3, _PLAIN: 1e-5, _MLSERVER: 1e-5, _OPENVINO: 2e-2}


def sizes(rig: Rig) -> str:
    """Usable QPS by request size, at a 20 ms limit"""
    server = rig.serve("cold")
    targets = {f"{size:,}": rig.warmed(server, rig.bodies(candidates=size)) for size in (100, 1000, 10_000)}
    found = rig.usable(targets, 20, rounds=1)
    rig.judge("Usable QPS for 10,000 candidates at 20 ms", found["10,000"].usable_qps, 1, at_least=True, form="{:.0f}")
    return markdown(("Candidates", *MEASURED), ([name, *cells(each)] for name, each in found.items()))


def models(rig: Rig) -> str:
    """Models, at 1,000 candidates and a 20 ms limit"""
    names = {"two-tower": "Two-tower", "cold-64-32": "COLD 64-32", "cold": "COLD 256-128-64"}
    names["cold-paper"] = "COLD 1024-512-256-128-64"
    found: dict[str, Measurement] = {}
    settings = {}
    for group, rounds in ((("two-tower", "cold-64-32"), 2), (("cold",), 1), (("cold-paper",), 1)):
        targets = {}
        for name in group:
            flags, targets[name] = rig.ours_tuned(name)
            settings[name] = f"`{flags}`, {engine_of(targets[name].server)}"
        found |= rig.usable(targets, 20, rounds)
        rig.servers.close()
    share = ratio(found["cold-64-32"].usable_qps, found["two-tower"].usable_qps)
    rig.judge("Usable QPS of COLD 64-32 against the two-tower", share, 0.7, at_least=True)
    rows = ([names[name], settings[name], *cells(each)] for name, each in found.items())
    return markdown(("Model", "Best setting", *MEASURED), rows)


def _score_errors(rig: Rig, targets: dict[str, Target], flat: FlatModel) -> dict[str, float]:
    """Each server's largest distance from our fp32 export, over all the candidates of a few requests."""
    errors = dict.fromkeys(targets, 0.0)
    with Ranker(build(rig.folder, "cold-fp32"), device="cpu") as ranker:
        for body in draw_requests(ranker.bundle, 1000, 5, top_k=1000, form="rows"):
            request, truth = json.loads(body), ranker.rank(ScoreRequest.parse(body))
            ids = [item["item_id"] for item in request["items"]]
            calls = {
                _OURS: ("/score", json.dumps(request | {"items": ids}).encode()),
                _OPENVINO: ("/score", json.dumps(request | {"items": ids}).encode()),
                _PLAIN: ("/score", body),
                _MLSERVER: (peer_servers.INFER, peer_servers.as_tensors(flat, body)),
            }
            for name, call in calls.items():
                reply = json.loads(targets[name].server.call(*call)[1])
                if name == _MLSERVER:
                    positions, scores = (output["data"] for output in reply["outputs"])
                    reply = {"items": [ids[at] for at in positions], "scores": scores}
                got = dict(zip(reply["items"], reply["scores"], strict=True))
                error = float(np.abs([got[item] for item in truth.items] - truth.scores).max())
                if not error <= _TOLERANCE[name]:
                    raise ColdrankError(
                        f"{name} differs from our scores by {error:.2g}; if the model has changed, --rebuild"
                    )
                errors[name] = max(errors[name], error)
    return errors


def peers(rig: Rig) -> str:
    """Beside the peers, at 1,000 candidates and a 100 ms limit"""
    flat, rows = FlatModel(peer_servers.flat_model(rig.folder), 1), rig.bodies(form="rows")
    shapes = [(1, 1), (1, CORES), (CORES, 1)]
    plain = {f"workers {w}, threads {t}": partial(peer_servers.plain, rig.folder, w, t) for w, t in shapes}
    shapes = [(0, 1), (0, CORES), (CORES, 1)]
    general = {f"workers {w}, threads {t}": partial(peer_servers.mlserver, rig.folder, w, t) for w, t in shapes}
    fronted = {
        f"{flags} --sub-batch={size}": partial(peer_servers.openvino, rig.folder, f"{flags} --sub-batch={size}")
        for flags in SETTINGS
        for size in (250, 1000)
    }
    sides = {
        _OURS: rig.ours_tuned("cold"),
        _PLAIN: rig.tuned(plain, rows),
        _MLSERVER: rig.tuned(general, [peer_servers.as_tensors(flat, body) for body in rows], peer_servers.INFER),
        _OPENVINO: rig.tuned(fronted, rig.bodies()),
    }
    targets = {name: target for name, (_, target) in sides.items()}
    errors, found = _score_errors(rig, targets, flat), rig.usable(targets, 100)
    for name, bound in ((_PLAIN, 8), (_MLSERVER, 5), (_OPENVINO, 1.5)):
        cheaper = found[name].cpu_ms_per_request / found[_OURS].cpu_ms_per_request
        rig.judge(f"Requests per CPU second against peer {name[:3]}", cheaper, bound, at_least=True)
    table = ([name, f"`{sides[name][0]}`", *cells(each), f"{errors[name]:.0e}"] for name, each in found.items())
    return markdown(("Server", "Best setting", *MEASURED, "Score error"), table)


def locust(rig: Rig) -> str:
    """The load generator against locust, both in a closed loop"""
    server, bundle, rows = rig.serve("cold"), build(rig.folder, "cold"), []
    target, seconds = rig.warmed(server, rig.bodies()), max(round(1.5 * rig.seconds), 1)
    for clients in (1, 8):
        ours, theirs = target.flat_out(seconds, clients), run_locust(server.url, bundle, users=clients, seconds=seconds)
        for tool, each in (("`coldrank bench`", ours), ("locust", theirs)):
            rows.append(
                [str(clients), tool, f"{each.qps:,.0f}", f"{each.p50_ms:.2f}", f"{each.p99_ms:.2f}", str(each.failures)]
            )
    return markdown(("Clients", "Generator", "QPS", "p50 ms", "p99 ms", "Failures"), rows)
