"""The objects under one prefix of an S3 bucket."""

import fnmatch
import functools
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    ProfileNotFound,
)

THREADS = 16
FAILURES = (BotoCoreError, Boto3Error, ClientError, OSError)


class Listed(NamedTuple):
    name: str
    size: int
    etag: str
    modified: float


class Body(NamedTuple):
    data: bytes
    age: float  # In seconds, by the store's own clock.


def is_refusal(error: BaseException) -> bool:
    """Whether trying again is of no use until someone has changed something."""
    if isinstance(error, ClientError):
        return _status(error) in (301, 400, 401, 403, 404) and _code(error) != "RequestTimeout"
    return isinstance(error, NoCredentialsError | ParamValidationError | ProfileNotFound)


@functools.cache
def _client() -> Any:
    return boto3.client(
        "s3",
        config=Config(
            connect_timeout=5,
            read_timeout=20,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=2 * THREADS,
            # Many stores other than Amazon's reject the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )


class Bucket:
    """Names are relative to the URL's prefix. Thread-safe."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._client = _client()

    def objects(self, prefix: str, after: str = "") -> Iterator[Listed]:
        """In the order of their names."""
        start = {"StartAfter": self._prefix + after} if after else {}
        for page in self._pages(prefix, **start):
            for each in page.get("Contents", ()):
                name = each["Key"].removeprefix(self._prefix)
                yield Listed(name, each["Size"], each["ETag"], each["LastModified"].timestamp())

    def folders(self, prefix: str) -> Iterator[str]:
        for page in self._pages(prefix, Delimiter="/"):
            for each in page.get("CommonPrefixes", ()):
                yield each["Prefix"].removeprefix(self._prefix + prefix).rstrip("/")

    def matching(self, pattern: str) -> list[str]:
        """The folders that match a shell pattern."""
        found = [""]
        for part in pattern.strip("/").split("/"):
            if any(sign in part for sign in "*?["):
                found = [f"{f}{n}/" for f in found for n in fnmatch.filter(self.folders(f), part)]
            else:
                found = [f"{folder}{part}/" for folder in found]
        return [folder.rstrip("/") for folder in found]

    def get(self, name: str, length: int | None = None) -> Body | None:
        """An object, or its first `length` bytes. None if there is no such object."""
        part = {"Range": f"bytes=0-{length - 1}"} if length else {}
        try:
            answer = self._client.get_object(**self._place(name), **part)
        except ClientError as error:
            if _code(error) == "NoSuchKey":
                return None
            raise
        now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
        return Body(answer["Body"].read(), (now - answer["LastModified"]).total_seconds())

    def put(self, name: str, data: bytes) -> str:
        """Returns the ETag."""
        return str(self._client.put_object(**self._place(name), Body=data)["ETag"])

    def create(self, name: str, data: bytes) -> bool:
        """Puts an object, and returns False if another writer has been first."""
        try:
            self._client.put_object(**self._place(name), Body=data, IfNoneMatch="*")
        except ClientError as error:
            if _status(error) in (409, 412):
                return False
            if _status(error) != 501:
                raise
            self.put(name, data)  # This store has no conditional writes.
        return True

    def upload(self, name: str, path: Path) -> str:
        """Uploads in parts, unless there is such an object already. Returns the ETag."""
        if not any(each.name == name for each in self.objects(name)):
            self._client.upload_file(str(path), **self._place(name))
        return next(self.objects(name)).etag

    def download(self, name: str, path: Path) -> None:
        self._client.download_file(**self._place(name), Filename=str(path))

    def delete(self, name: str) -> None:
        self._client.delete_object(**self._place(name))

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _pages(self, prefix: str, **options: str) -> Any:
        pages = self._client.get_paginator("list_objects_v2")
        return pages.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix, **options)


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))
