"""The measuring tools, against servers whose behaviour is known.

No test asks the machine to be fast: a busy one only ever makes latencies longer, and every bound here allows for that.
"""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy import stats

from coldrank import Ranker
from coldrank.bench.generator import encode_posts, open_loop, poisson
from coldrank.bench.locust import run_locust
from coldrank.bench.measure import Plan, Target, at_load, measure
from coldrank.bench.requests import draw_requests
from coldrank.bench.search import highest_passing
from coldrank.bench.server import Server, running, serving
from coldrank.bundle.bundle import Bundle
from coldrank.errors import ColdrankError
from coldrank.request import ScoreRequest
from support import COLDRANK, coldrank


@contextmanager
def queue(service_seconds=0.0):
    """A server that handles one request at a time. The body names the reply. Yields it, and the bodies it has read."""
    turn, seen = threading.Lock(), []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            seen.append(body := self.rfile.read(int(self.headers["Content-Length"])))
            with turn:
                time.sleep(service_seconds)
            self.close_connection = body in (b"hang up", b"garbage", b"last")
            self.wfile.write(
                {
                    b"refuse": b"HTTP/1.1 503 Busy\r\nContent-Length: 4\r\n\r\nbusy",
                    b"hang up": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf",
                    b"garbage": b"not HTTP\r\n\r\n",
                    b"last": b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
                }.get(body, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n")
            )

    class Listener(ThreadingHTTPServer):
        request_queue_size = 512

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield Server(psutil.Process(), listener.server_port, 0), seen
        finally:
            listener.shutdown()


def test_arrivals_are_poisson_and_seeded():
    times = poisson(200, 5000)
    assert times[-1] == pytest.approx(25)
    assert stats.kstest(np.diff(times), stats.expon(scale=1 / 200).cdf).pvalue > 0.01
    assert np.array_equal(times, poisson(200, 5000))


def test_latency_includes_the_queue():
    """A closed loop would see one service time per request. The k-th answer cannot come before k of them."""
    arrivals = poisson(200, 30)
    with queue(0.02) as (server, _):
        trace = open_loop(server.port, encode_posts("/", [b"{}"]), arrivals, limit=30)
    assert np.isfinite(trace.latency).all()
    assert (np.sort(arrivals + trace.latency) >= 0.02 * np.arange(1, 31)).all()
    assert (trace.lag >= 0).all()


def test_refusals_and_broken_replies_are_misses():
    bodies = [b"{}", b"refuse", b"last", b"hang up", b"x" * 3_000_000, b"garbage"]
    with queue() as (server, seen):
        point = Target(server, bodies).at(qps=120, limit_ms=30_000, seconds=0.1)
    assert (point.requests, point.failures, point.miss_share) == (36, 18, 0.5)
    assert not point.passed
    assert sorted(seen) == sorted(bodies * 6)


def test_the_shortest_closed_loop_still_sends():
    with queue() as (server, _):
        assert Target(server, [b"{}"]).flat_out(0, clients=3).requests == 3


def test_a_server_that_is_gone_misses_everything():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        target = Target(Server(psutil.Process(), unused.getsockname()[1], 0), [b"{}"])
        assert target.at(qps=100, limit_ms=1000, seconds=0.02).miss_share == 1
        with pytest.raises(ColdrankError, match=r"answered no request.*refused"):
            target.flat_out(0.05)


def test_no_load_is_usable_below_the_service_time():
    with queue(0.01) as (server, _):
        found = Target(server, [b"{}"]).measure(Plan(limit_ms=5, seconds=0.2))
    assert found.usable_qps == 0
    assert found.p50_ms >= 10
    assert 0 < found.capacity_qps <= 100


def test_a_late_generator_takes_the_blame(monkeypatch):
    sleep = time.sleep
    with queue() as (server, _):
        main = threading.current_thread()
        monkeypatch.setattr(time, "sleep", lambda s: sleep(1.5 if threading.current_thread() is main else s))
        point = Target(server, [b"{}"]).at(qps=10, limit_ms=1000, seconds=0.1)
    assert not point.passed
    assert point.generator_bound


@pytest.mark.parametrize("guess", [70, 95, 100, 130])
@pytest.mark.parametrize("noisy", range(5))
def test_the_search_survives_a_bad_guess_and_a_noisy_probe(guess, noisy):
    probes = []

    def passes(qps):
        probes.append(qps)
        return qps <= 100 and len(probes) != noisy

    assert 94 <= highest_passing(passes, guess) <= 100
    assert len(probes) <= 12


def test_the_search_ends_when_nothing_passes():
    assert highest_passing(lambda _: False, 100) == 0


def test_every_form_is_a_request_that_the_ranker_knows(bundle_path):
    bundle = Bundle(bundle_path)
    drawn = {form: draw_requests(bundle, 50, 3, top_k=None, form=form) for form in ("ids", "columns", "rows")}
    with Ranker(bundle) as ranker:
        rankings = {form: ranker.rank(ScoreRequest.parse(bodies[0])) for form, bodies in drawn.items()}
    assert all(len(set(each.items)) == 50 and not each.unknown_items for each in rankings.values())
    np.testing.assert_array_equal(rankings["columns"].scores, rankings["rows"].scores)
    assert set(json.loads(drawn["columns"][0])["items"]) == set(bundle.spec.columns("item"))
    assert len(set(drawn["ids"])) == 3
    assert drawn["ids"] == draw_requests(bundle, 50, 3, top_k=None) != draw_requests(bundle, 50, 3, top_k=None, seed=1)


def test_more_candidates_than_the_catalog_holds(bundle_path):
    bundle = Bundle(bundle_path)
    request = json.loads(draw_requests(bundle, 20_000, 1)[0])
    assert (len(request["items"]), request["top_k"]) == (20_000, 100)
    assert set(request["items"]) == set(bundle.sample().item_ids)


@pytest.mark.slow
def test_bench_prints_json_and_draws(bundle_path, tmp_path):
    flags = ["--candidates=10", "--candidates=200", "--p99-ms=5000", "--seconds=0.05", "--json"]
    done = coldrank("bench", bundle_path, *flags, "--plot", tmp_path / "load.svg")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert [(each["candidates"], each["model"]) for each in results] == [(10, "cold"), (200, "cold")]
    for each in results:
        assert each["usable_qps"] == max(point["qps"] for point in each["points"] if point["miss_share"] <= 0.01)
        assert 0 < each["p50_ms"] <= each["p99_ms"]
        assert each["memory_mb"] > 10
    assert "200 candidates" in (tmp_path / "load.svg").read_text()


@pytest.mark.slow
def test_bench_offers_one_load(bundle_path):
    done = coldrank("bench", bundle_path, "--candidates", 10, "--qps", 200, "--p99-ms", 0.001, "--seconds", 0.05)
    assert done.returncode == 0, done.stderr
    assert "100.0%" in done.stdout
    assert "at 200 QPS" in done.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupted_bench_stops_its_server(bundle_path, stop):
    command = [*COLDRANK, "bench", bundle_path, "--qps", "5", "--seconds", "60"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Measuring") for line in process.stderr)
        servers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + stop
    assert servers
    assert not any(server.is_running() for server in servers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--p99-ms", "nan"], "--p99-ms: "),
        (["--plot", "no/such/folder.png"], "--plot: "),
        (["nowhere"], "not a bundle"),
    ],
)
def test_bad_options_fail_before_anything_starts(bundle_path, flags, message):
    done = coldrank("bench", bundle_path, *flags)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert message in line


def test_bad_arguments_are_coldrank_errors(bundle_path):
    with pytest.raises(ColdrankError, match="candidates"):
        measure(bundle_path, candidates=0, limit_ms=10)
    with pytest.raises(ColdrankError, match="qps"):
        at_load(bundle_path, candidates=1, limit_ms=10, qps=0)
    with (
        pytest.raises(ColdrankError, match="did not start: no luck"),
        running([sys.executable, "-c", "exit('no luck')"]),
    ):
        pass


@pytest.mark.slow
def test_locust_counts_what_the_server_counts(bundle_path):
    with serving(bundle_path) as server:
        result = run_locust(server.url, bundle_path, candidates=20, users=1, seconds=1)
        metrics = dict(line.rsplit(" ", 1) for line in server.call("/metrics")[1].decode().splitlines())
    assert result.failures == 0
    assert 0 <= float(metrics['coldrank_requests_total{status="200"}']) - result.requests <= 1
    assert 0 < result.p50_ms <= result.p99_ms
    assert "gevent" not in sys.modules


def test_the_locustfile_keeps_fractions_of_a_millisecond():
    script = (
        "import locustfile, locust.stats as s; r = s.RequestStats();"
        "[r.log_request('POST', '/score', ms, 0) for ms in (0.1, 0.4321, 7)];"
        "print(r.total.get_response_time_percentile(0.5), locustfile.ScoreUser.__name__)"
    )
    folder = Path(__file__).parents[2] / "load_tests"
    done = subprocess.run([sys.executable, "-Bc", script], cwd=folder, capture_output=True, text=True)
    assert done.stdout.split() == ["0.432", "ScoreUser"], done.stderr
