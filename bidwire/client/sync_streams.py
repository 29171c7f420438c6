"""Streams and forwards with blocking calls. One thread may read a stream while another writes it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Protocol, Self, TypeVar

from bidwire.client.forwarding import AsyncForward
from bidwire.client.streams import AsyncStream, StreamPiece, StreamResult
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.streams import Route
from bidwire_shared.protocol.views import JobStatus

Result = TypeVar("Result")
Twin = TypeVar("Twin", AsyncStream, AsyncForward)


class Caller(Protocol):
    def __call__(self, call: Callable[[], Awaitable[Result]], /) -> Result: ...


class _Blocking(Generic[Twin]):
    def __init__(self, twin: Twin, call: Caller) -> None:
        self._twin: Twin = twin
        self._call = call
        self.route: Route = twin.route

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._call(self._twin.close)
        except ClusterError as error:
            # Its client has closed it already.
            if error.code != "closed":
                raise


class Stream(_Blocking[AsyncStream]):
    """`AsyncStream` with blocking calls."""

    @property
    def exit_code(self) -> int | None:
        return self._twin.exit_code

    def read(self) -> StreamPiece | None:
        return self._call(self._twin.read)

    def write(self, data: bytes) -> None:
        self._call(partial(self._twin.write, data))

    def write_eof(self) -> None:
        self._call(self._twin.write_eof)

    def resize(self, columns: int, rows: int) -> None:
        self._call(partial(self._twin.resize, columns, rows))

    def wait(self) -> int | None:
        return self._call(self._twin.wait)

    def communicate(self, input: bytes = b"") -> StreamResult:
        return self._call(partial(self._twin.communicate, input))


class Forward(_Blocking[AsyncForward]):
    """`AsyncForward` with blocking calls. It serves on the client's thread, while the program goes on."""

    @property
    def port(self) -> int:
        return self._twin.port

    def wait(self) -> JobStatus:
        return self._call(self._twin.wait)
