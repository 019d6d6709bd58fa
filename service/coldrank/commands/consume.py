"""`coldrank events consume`, and `coldrank events rejected`."""

import logging.config
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from coldrank.commands.events import State
from coldrank.commands.options import with_options
from coldrank.http.logs import LOGGING
from coldrank.kafka.settings import ConsumerSettings
from coldrank.live.opening import open_store
from coldrank.live.set_aside import REJECTED, WAITING, SetAside

_BUNDLE = typer.Argument(
    envvar="COLDRANK_BUNDLE", help="The bundle or MODELS folder (default: the one that is served on --state)"
)


@with_options(ConsumerSettings)
def consume(
    state: State,
    topic: Annotated[list[str], typer.Option(help="Give it again for each further topic")],
    bundle: Annotated[Path | None, _BUNDLE] = None,
    until_end: Annotated[bool, typer.Option("--until-end", help="Stop at the end of the topics")] = False,
    **options: Any,
) -> None:
    """Store the feedback in Kafka topics, as POST /feedback would. A message is one event, in JSON.

    A variable such as COLDRANK_KAFKA_SASL_PASSWORD sets librdkafka's property sasl.password.
    """
    from coldrank.kafka.consumer import consume

    logging.config.dictConfig(LOGGING)
    consume(bundle, state, topic, ConsumerSettings(**options), until_end)


def rejected(
    state: State,
    waiting: Annotated[bool, typer.Option("--waiting", help="The clicks that wait for their impression")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Remove each message once it has been printed")] = False,
) -> None:
    """Print the messages that `consume` has set aside, with their reasons: a line of JSON each, oldest first."""
    messages = SetAside(open_store(state, create=False), WAITING if waiting else REJECTED)
    printed: set[tuple[object, ...]] = set()
    for number, entries in messages.pages():
        for message, reason, at, *_ in entries:
            place = {"topic": message.topic, "partition": message.partition, "offset": message.offset}
            if (identity := (*place.values(), hash(message.value))) not in printed:  # a restart may read one twice
                printed.add(identity)
                text = None if message.value is None else message.value.decode(errors="backslashreplace")
                line = {"time": datetime.fromtimestamp(at, UTC), **place, "reason": reason, "message": text}
                typer.echo(orjson.dumps(line))
        if clear:
            messages.remove(number, entries)
