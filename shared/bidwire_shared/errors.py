"""The errors that users see. Each says what was wrong, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class BidwireError(Exception):
    """`code` is a stable word for programs, and the message is for people."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.message = message
        self.code = code

    def __str__(self) -> str:
        return self.message


class InputError(BidwireError):
    """The caller's arguments or files are wrong. The CLI exits with 2."""

    def __init__(self, message: str, code: str = "bad_input") -> None:
        super().__init__(message, code)


class ClusterError(BidwireError):
    """Bidwire itself could not do it. The CLI exits with 125."""

    def __init__(self, message: str, code: str = "unavailable") -> None:
        super().__init__(message, code)


@contextmanager
def bare_errors() -> Iterator[None]:
    """Take a `BidwireError` out of the groups that task groups wrap it in, unless a bug came with it."""
    try:
        yield
    except BaseExceptionGroup as group:
        ours, others = group.split(BidwireError)
        if ours is None or others is not None:
            raise
        error: BaseException = ours
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
