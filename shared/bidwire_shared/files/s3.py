"""Reads and writes files in S3. Every call blocks, and fails with a `ClusterError` that has the cause."""

import collections
import contextlib
import importlib.util
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

MAX_KEY_BYTES = 1024
TRIES = 7
# Requests at once, for all of a call's files and their parts.
_REQUESTS = 8
_OPEN_FILES = 16
_POLL_S = 0.005


class Object(NamedTuple):
    key: str
    size: int
    etag: str


def is_installed() -> bool:
    return importlib.util.find_spec("boto3") is not None


def split(address: str) -> tuple[str, str]:
    """The bucket and the key, which is taken as it is written: `?`, `#` and `%` mean nothing."""
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return bucket, key


class S3:
    """Finds its credentials, region and endpoint as the AWS CLI does, at first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: S3Client | None = None

    def find(self, address: str) -> list[Object]:
        """The object of that key, or else those below it. There is at least one."""
        bucket, key = split(address)
        with self._client() as client:
            if key and not key.endswith("/"):
                try:
                    head = client.head_object(Bucket=bucket, Key=key)
                    return [Object(key, head["ContentLength"], head["ETag"])]
                except client.exceptions.ClientError as error:
                    # A missing key gives 403 to those who may list only a part of the bucket.
                    if error.response["Error"]["Code"] not in ("403", "404"):
                        raise
            objects: list[Object] = []
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=_prefix(key)):
                checkpoint()
                objects += (Object(o["Key"], o["Size"], o["ETag"]) for o in page.get("Contents", ()))
                if len(objects) > safe_paths.MAX_ENTRIES:
                    raise InputError(
                        f"it has more than {safe_paths.MAX_ENTRIES:,} objects: name a longer prefix"
                    )
        if not objects:
            raise ClusterError("S3 has no such object, and none below it", "not_found")
        return objects

    def download(self, address: str, objects: list[Object], target: Path) -> None:
        """Write what `find` gave at `target`. After a failure, what is there is for the caller to remove."""
        bucket, key = split(address)
        names: dict[str, str] = {}
        for found in objects:
            name = safe_paths.joined(target.name, safe_paths.plain_name(found.key[len(_prefix(key)) :]))
            if found.key.endswith("/"):  # It is how the console marks a folder.
                safe_paths.make_folder(target.parent, name)
            elif (other := names.setdefault(name, found.key)) != found.key:
                raise InputError(f"the keys {quoted(other, 200)} and {quoted(found.key, 200)} name one file")
        self._move(bucket, ((safe_paths.create_file(target.parent, n), k) for n, k in names.items()))

    def upload(
        self, listing: Listing, address: str, earlier: str = "", unchanged: Collection[str] = ()
    ) -> int:
        """Store files below a prefix, and count the objects. A link to a file is stored as that file.

        It opens them by path, so nobody with fewer rights may be able to change them meanwhile. S3 itself
        copies the `unchanged` ones from the prefix `earlier`, in the same bucket.
        """
        bucket, key = split(address)
        parents = {entry.name.rpartition("/")[0] for entry in listing.entries if entry.kind != "link"}
        files: dict[str, str | Object] = {}
        for name, source in safe_paths.files_of(listing):
            there = Object(_key(split(earlier)[1], name), 0, "") if name in unchanged else None
            files[_key(key, name)] = there or str(listing.root / source)
        empty = [e.name for e in listing.entries if e.kind == "folder" and e.name not in parents]
        for name in empty:
            self.write(f"s3://{bucket}/{_key(key, f'{name}/' if name else '')}", b"")
        # By its path, boto3 streams a file. From an open one, it would hold each part in memory.
        self._move(bucket, ((source, name) for name, source in files.items()))
        return len(files) + len(empty)

    def remove(self, address: str, is_unwanted: Callable[[str], bool]) -> None:
        """Delete objects below a prefix, chosen by the rest of their keys."""
        bucket, key = split(address)
        with self._client() as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=_prefix(key)):
                for found in page.get("Contents", ()):
                    checkpoint()
                    # One by one, since not every service takes the checksum of a request for many.
                    if is_unwanted(found["Key"][len(_prefix(key)) :]):
                        client.delete_object(Bucket=bucket, Key=found["Key"])

    def write(self, address: str, data: bytes) -> None:
        bucket, key = split(address)
        with self._client() as client:
            client.put_object(Bucket=bucket, Key=key, Body=data)

    def read(self, address: str, most_bytes: int) -> bytes:
        bucket, key = split(address)
        with self._client() as client:
            body = client.get_object(Bucket=bucket, Key=key)["Body"]
            with contextlib.closing(body):
                return body.read(most_bytes)

    def _move(self, bucket: str, files: Iterable[tuple[str | Object | BinaryIO, str]]) -> None:
        """Upload each path or copy each object to its key, or download a key to its open file.

        boto3 splits a large file into parts, retries them, and aborts an upload that cannot finish.
        """
        moving: collections.deque[tuple[Any, contextlib.ExitStack]] = collections.deque()

        def wait_until(left: int) -> None:
            while len(moving) > left:
                checkpoint()
                if moving[0][0].done():
                    moving[0][0].result()
                    moving.popleft()[1].close()
                else:
                    time.sleep(_POLL_S)

        with self._client() as client:
            from boto3.s3.transfer import TransferConfig, create_transfer_manager

            config = TransferConfig(
                max_concurrency=_REQUESTS, max_io_queue=_REQUESTS, preferred_transfer_client="classic"
            )
            with create_transfer_manager(client, config) as mover:
                try:
                    for file, key in files:
                        opened = contextlib.ExitStack()
                        if isinstance(file, str):
                            moving.append((mover.upload(file, bucket, key), opened))
                        elif isinstance(file, Object):
                            moving.append(
                                (mover.copy({"Bucket": bucket, "Key": file.key}, bucket, key), opened)
                            )
                        else:
                            moving.append((mover.download(bucket, key, opened.enter_context(file)), opened))
                        wait_until(_OPEN_FILES)
                    wait_until(0)
                finally:
                    for _, opened in moving:
                        opened.close()

    @contextlib.contextmanager
    def _client(self) -> Iterator["S3Client"]:
        try:
            import boto3
            from botocore.config import Config
            from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError
            from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
        except ImportError:
            raise ClusterError("S3 needs boto3: pip install 'bidwire[aws]'", "missing_extra") from None
        try:
            with self._lock:
                if self._made is None:
                    config = Config(
                        retries={"mode": "standard", "total_max_attempts": TRIES}, max_pool_connections=32
                    )
                    self._made = boto3.Session().client("s3", config=config)
                client = self._made
            yield client
        except (BotoCoreError, ClientError, RetriesExceededError, S3DownloadFailedError) as error:
            # Credentials that were missing may be there the next time.
            self._made = None
            if isinstance(error, ClientError):
                passing = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
            else:
                passing = isinstance(error, ConnectionError | HTTPClientError)
            raise ClusterError(f"S3: {error}", "unavailable" if passing else "s3") from None


def _prefix(key: str) -> str:
    """Ends with a slash, so that `set` does not take in `set-2`."""
    return f"{key}/" if key and not key.endswith("/") else key


def _key(prefix: str, name: str) -> str:
    key = _prefix(prefix) + name
    try:
        if len(key.encode()) <= MAX_KEY_BYTES:
            return key
    except UnicodeEncodeError:
        pass
    raise InputError(
        f"S3 cannot name {quoted(name, 200)}: a key is UTF-8, and {MAX_KEY_BYTES:,} bytes at most"
    )
