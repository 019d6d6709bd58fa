"""librdkafka's properties, from a file and the environment. No message shows a secret among them."""

import os
import re
from pathlib import Path

from coldrank.environment import PREFIX
from coldrank.errors import SpecError
from coldrank.kafka.settings import ConsumerSettings

BROKERS = "bootstrap.servers"
_VARIABLES = f"{PREFIX}KAFKA_"
_LINE = re.compile(r"([a-z][a-z0-9._]*)\s*=\s*(.*)")
_SECRET = re.compile(r"password|passphrase|secret|\.pem$|\.config$")


def read_properties(settings: ConsumerSettings) -> dict[str, str]:
    """A flag beats a variable such as COLDRANK_KAFKA_SASL_PASSWORD, which beats the file."""
    properties = _from_file(settings.kafka_config) if settings.kafka_config else {}
    for variable, value in os.environ.items():
        if variable.startswith(_VARIABLES) and variable != f"{_VARIABLES}CONFIG" and value:
            properties[variable.removeprefix(_VARIABLES).lower().replace("_", ".")] = value.strip()
    properties |= {name: value for name, value in ((BROKERS, settings.kafka), ("group.id", settings.group)) if value}
    if not properties.get(BROKERS) or "@" in properties[BROKERS]:
        raise SpecError(
            f"--kafka: expected HOST:PORT. A user and a password go in --kafka-config, or in {_VARIABLES}SASL_USERNAME "
            f"and {_VARIABLES}SASL_PASSWORD"
        )
    return properties


def _from_file(path: Path) -> dict[str, str]:
    properties = {}
    for number, line in enumerate(map(str.strip, path.read_text("utf-8-sig", "replace").splitlines()), 1):
        if found := _LINE.fullmatch(line):
            properties[found[1]] = found[2]
        elif line and not line.startswith(("#", "!")):
            raise SpecError(f"{path}, line {number}: expected name=value in UTF-8, such as sasl.mechanism=PLAIN")
    return properties


def without_secrets(text: str, properties: dict[str, str]) -> str:
    secrets = [value for name, value in properties.items() if value and _SECRET.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
