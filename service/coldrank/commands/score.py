"""`coldrank score`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coldrank.commands.options import EngineOption, NativePathOption
from coldrank.engines.base import Device
from coldrank.errors import ColdrankError, RequestError

if TYPE_CHECKING:
    from coldrank.ranker import Ranker


def score(
    bundle: Annotated[Path, typer.Argument(help="What `coldrank export` wrote.")],
    requests: Annotated[
        typer.FileText,
        typer.Argument(encoding="utf-8-sig", help="JSON Lines: one body of POST /score a line. - is standard input."),
    ] = "-",  # type: ignore[assignment]
    device: Annotated[Device, typer.Option(help="cuda fails unless CUDA is really in use.")] = "auto",
    engine: EngineOption = "auto",
    native_path: NativePathOption = None,
) -> None:
    """Rank a file of requests offline, and print one reply a line.

    A bad request gets an error in its place, so that the replies stay in step, and the exit status is then 1.
    """
    import orjson

    from coldrank.ranker import Ranker

    failures = []
    with Ranker(bundle, device=device, engine=engine, native_path=native_path) as ranker:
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
