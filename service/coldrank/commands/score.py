"""`coldrank score`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import coldrank
from coldrank.bundle.registry import local_bundle
from coldrank.commands.options import DelayOption, EngineOption, NativePathOption, ReplayOption
from coldrank.engines.base import Device
from coldrank.errors import ColdrankError, RequestError, SpecError
from coldrank.s3 import described

if TYPE_CHECKING:
    from coldrank.ranker import Ranker


_FOR_REQUESTS = {
    "requests": "A file of requests",
    "device": "--device",
    "engine": "--engine",
    "native_path": "--native-path",
}
_FOR_A_LOG = {"output": "--output", "keep": "--keep", "replay": "--replay", "delay": "--delay"}


def score(
    context: typer.Context,
    bundle: Annotated[Path, typer.Argument(help="What `coldrank export` wrote.")],
    requests: Annotated[
        typer.FileText,
        typer.Argument(encoding="utf-8-sig", help="JSON Lines: one body of POST /score a line. - is standard input."),
    ] = "-",  # type: ignore[assignment]
    device: Annotated[Device, typer.Option(help="cuda fails unless CUDA is really in use.")] = "auto",
    engine: EngineOption = "auto",
    native_path: NativePathOption = None,
    log: Annotated[str | None, typer.Option(metavar="FILE", help="Score each row of this table instead.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The Parquet file for a log's scores.")] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COL", help="Copy to the output. Repeatable.")] = None,
    replay: ReplayOption = False,
    delay: DelayOption = None,
) -> None:
    """Rank a file of requests offline, and print one reply a line. Or with --log, score each row of a table.

    A bad request gets an error in its place, so that the replies stay in step, and the exit status is then 1.
    """
    for name, option in (_FOR_A_LOG if log is None else _FOR_REQUESTS).items():
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise SpecError(f"{option} {'needs' if log is None else 'does not go with'} --log")
    if log is not None:
        if output is None:
            raise SpecError("--log needs a file for the scores, such as -o scores.parquet")
        coldrank.score_log(bundle, log, output, keep=keep or (), replay=replay, delay=delay)
        typer.echo(f"Wrote {described(output)}")
        return
    import orjson

    from coldrank.ranker import Ranker

    failures = []
    with Ranker(local_bundle(bundle), device=device, engine=engine, native_path=native_path) as ranker:
        try:
            for reply in _replies(ranker, requests):
                sys.stdout.buffer.write(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n")
                if "detail" in reply:
                    failures.append(f"line {reply['line']}: {reply['detail']}")
        except UnicodeDecodeError as error:
            raise ColdrankError(f"{requests.name} is not UTF-8 text; save it as UTF-8") from error
    sys.stdout.buffer.flush()
    if failures:
        more = f" (and {len(failures) - 1:,} more; each line must hold one whole request)" if failures[1:] else ""
        raise ColdrankError(f"{requests.name}, {failures[0]}{more}")


def _replies(ranker: "Ranker", lines: Iterable[str]) -> Iterator[dict[str, object]]:
    from coldrank.request import ScoreRequest

    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield ranker.rank(ScoreRequest.parse(line.encode())).reply()
            except RequestError as error:
                yield {"line": number, "detail": str(error), "field": error.field}
