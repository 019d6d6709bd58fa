"""S3, and the stores that speak its protocol. boto3 finds the keys and the endpoint, as it does for the AWS CLI."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from coldrank.errors import SpecError, StateError, StoreError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

_SCHEME = "s3:"
_TRANSFERS = 8  # files at a time
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict")


class S3OutageError(StateError):
    """S3 is out of reach or busy, and may well be back soon."""


class MissingObjectError(StoreError):
    pass


class ConflictError(StoreError):
    """Another writer was first."""


class Entry(NamedTuple):
    name: str  # below the prefix that was listed
    size: int
    written_at: float
    tag: str


def is_s3(location: str | Path) -> bool:
    """A URL that has been through `Path` has lost a slash, and still counts."""
    return Path(location).parts[:1] == (_SCHEME,)


def described(location: str | Path) -> str:
    return str(S3Path.parse(location) if is_s3(location) else location)


def transfer_each(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(transfer, names))


@lru_cache(1)
def _client(settings: frozenset[tuple[str, str]]) -> "S3Client":
    """A client keeps the variables that it was made with, so there is a new one if those `settings` change."""
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=3, read_timeout=10, retries={"mode": "standard"}, max_pool_connections=80)
    return boto3.Session().client("s3", config=config)


class S3Path(NamedTuple):
    """An object, or the prefix of some."""

    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str | Path) -> "S3Path":
        bucket, _, key = Path(url).as_posix().partition("/")[2].partition("/")
        if not re.fullmatch(r"\w[\w.-]*", bucket):  # the message does not repeat it, since it may hold a key
            raise SpecError(
                "expected s3://BUCKET/PATH. Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and the address of "
                "a store other than AWS in AWS_ENDPOINT_URL"
            )
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"{_SCHEME}//{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, f"{self.key}/{name}" if self.key else name)

    @contextmanager
    def _request(self) -> Iterator["S3Client"]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield _client(frozenset(each for each in os.environ.items() if each[0].startswith("AWS_")))
        except (BotoCoreError, ClientError, Boto3Error, ValueError) as error:
            raise self._explained(error) from error

    def _explained(self, error: BaseException) -> StoreError | S3OutageError:
        from boto3.exceptions import RetriesExceededError, S3UploadFailedError
        from botocore import exceptions

        if isinstance(error, S3UploadFailedError) and error.__context__:
            error = error.__context__
        broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(error, (*broken, RetriesExceededError)):
            return S3OutageError(f"cannot reach {self}: {error}")
        if isinstance(error, exceptions.NoCredentialsError):
            return StoreError(f"{self}: found no keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")
        if not isinstance(error, exceptions.ClientError):
            return StoreError(f"{self}: {error}")
        code, message = error.response["Error"].get("Code"), error.response["Error"].get("Message")
        if code in ("NoSuchKey", "404"):
            return MissingObjectError(f"{self} does not exist")
        if code in _CONFLICTS:
            return ConflictError(f"{self} was changed by another writer")
        is_outage = error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500 and code != "NotImplemented"
        return (S3OutageError if is_outage else StoreError)(f"{self}: {message} ({code})")

    def exists(self) -> bool:
        with suppress(MissingObjectError), self._request() as client:
            return bool(client.head_object(Bucket=self.bucket, Key=self.key))
        return False

    def read(self) -> tuple[bytes, str]:
        """A small object, and the tag that tells this state of it from any other."""
        with self._request() as client:
            reply = client.get_object(Bucket=self.bucket, Key=self.key)
            return reply["Body"].read(), reply["ETag"]

    def replace(self, body: bytes, tag: str | None) -> None:
        """Write it only if it still has this tag or, without one, is absent. Raises `ConflictError` otherwise."""
        with self._request() as client:
            if tag is None:
                client.put_object(Bucket=self.bucket, Key=self.key, Body=body, IfNoneMatch="*")
            else:
                client.put_object(Bucket=self.bucket, Key=self.key, Body=body, IfMatch=tag)

    def upload(self, file: Path) -> None:
        with self._request() as client:
            client.upload_file(str(file), self.bucket, self.key)

    def download(self, file: Path) -> None:
        """The file appears only once it is whole."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._request() as client:
            client.download_file(self.bucket, self.key, str(file))

    def entries(self, start: str = "") -> Iterator[Entry]:
        """The objects below this prefix whose names have this `start`, without the markers of empty folders."""
        prefix = (self / "").key
        with self._request() as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix + start):
                for each in page.get("Contents", ()):
                    if not each["Key"].endswith("/"):
                        name = each["Key"].removeprefix(prefix)
                        yield Entry(name, each["Size"], each["LastModified"].timestamp(), each["ETag"])

    def delete(self) -> None:
        with self._request() as client:
            client.delete_object(Bucket=self.bucket, Key=self.key)
