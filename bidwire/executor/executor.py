"""`bidwire.Executor`. Every program that uses the client imports this file, so it imports the rest late."""

import concurrent.futures
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from bidwire.client.arguments import whole_number
from bidwire.client.async_client import AsyncClient, Cluster
from bidwire.client.sync_client import Client
from bidwire_shared.errors import InputError

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_USUAL_WORKERS = 64
_MAX_WORKERS = 1000


class Executor(concurrent.futures.Executor):
    """Runs functions on up to `max_workers` workers, each of which is a job with these job-file fields.

    Without a `client` it finds the cluster as `bidwire run` does, and starts a temporary one if none is
    known. A call whose worker is lost runs again `retries` times (3), and a worker goes once it has had no
    call for `idle_timeout` (30s).
    """

    def __init__(
        self,
        client: Client | AsyncClient | Cluster | None = None,
        *,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **job_fields: Any,
    ) -> None:
        from bidwire.executor.session import Session

        most = _USUAL_WORKERS if max_workers is None else max_workers
        # Dask and others size their work by this name.
        self._max_workers = whole_number("max_workers", most, 1, _MAX_WORKERS)
        if initializer is not None and not callable(initializer):
            raise InputError(f"the initializer must be a function, not {initializer!r}")
        self._session = Session(client, self._max_workers, initializer, tuple(initargs), job_fields)
        weakref.finalize(self, self._session.close_soon)

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> concurrent.futures.Future[Result]:
        """The function and its arguments are pickled now, so later changes to them do not reach the call."""
        return self._session.submit(fn, (args, kwargs))

    def map(self, fn: Callable[..., Result], *iterables: Iterable[Any], **options: Any) -> Iterator[Result]:
        """Takes the standard `timeout`. A `chunksize` is not needed, and changes nothing."""
        from bidwire.executor.pickling import Pickled

        # If it cannot be pickled, each call says so.
        with contextlib.suppress(Exception):
            fn = cast(Any, Pickled(self._session.pickling.dumps(fn)))
        return super().map(fn, *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._session.close(cancel_futures)
        if wait:
            self._session.join()

    def terminate_workers(self) -> None:
        """Cancel the calls that wait, and end the workers now. Running calls fail."""
        self._session.terminate()
        self._session.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C reaches the workers of a local pool too.
        if kind and issubclass(kind, KeyboardInterrupt):
            self.terminate_workers()
        self.shutdown()
