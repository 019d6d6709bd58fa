"""A locustfile. Importing it adds its flags to locust, and keeps response times to three significant digits."""

import sys
from collections.abc import Iterator
from itertools import cycle
from typing import Any, ClassVar, get_args

from locust import FastHttpUser, events, stats, task
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from coldrank.bench.requests import Form, draw_requests, pool_size
from coldrank.bundle.bundle import Bundle
from coldrank.errors import ColdrankError

_HEADERS = {"Content-Type": "application/json"}


class ScoreUser(FastHttpUser):
    """Sends `POST /score` again as soon as it has an answer. The bodies are encoded beforehand."""

    host = "http://127.0.0.1:8000"
    bodies: ClassVar[Iterator[Any]]  # bytes, which locust takes though its annotations leave them out

    @task
    def score(self) -> None:
        self.client.post("/score", data=next(self.bodies), headers=dict(_HEADERS))


def _three_digits(response_time: float) -> Any:
    return float(f"{response_time:.3g}")


def _add_flags(parser: Any) -> None:
    def add(flag: str, **options: Any) -> None:
        parser.add_argument(f"--{flag}", env_var=f"COLDRANK_{flag.upper()}", include_in_web_ui=False, **options)

    add("bundle", help="The bundle to draw requests from")
    add("candidates", type=int, default=1000, help="Candidates per request")
    add("form", choices=get_args(Form), default="ids", help="How items are sent")


def _draw(environment: Environment, **_: Any) -> None:
    options: Any = environment.parsed_options
    if isinstance(environment.runner, MasterRunner):
        return
    if not options.bundle:
        sys.exit("error: name the bundle to draw requests from, with --bundle or COLDRANK_BUNDLE")
    count = pool_size(options.candidates if options.form == "ids" else 8 * options.candidates)
    try:
        bundle = Bundle(options.bundle, verify=False)
        ScoreUser.bodies = cycle(draw_requests(bundle, options.candidates, count, form=options.form))
    except ColdrankError as error:
        sys.exit(f"error: {error}")


def _print_percentiles(environment: Environment, **_: Any) -> None:
    """Locust's own tables cut every time to whole milliseconds."""
    total = environment.stats.total
    if total.num_requests and not isinstance(environment.runner, WorkerRunner):
        times = (f"p{100 * share:g} {total.get_response_time_percentile(share):g} ms" for share in (0.5, 0.99, 0.999))
        print(f"{total.total_rps:,.0f} QPS, {', '.join(times)}, {total.num_failures:,} failures", file=sys.stderr)


stats.bucket_response_time = _three_digits
for _event, _listener in (
    (events.init_command_line_parser, _add_flags),
    (events.init, _draw),
    (events.quitting, _print_percentiles),
):
    _event.add_listener(_listener)  # type: ignore[no-untyped-call]
