"""The error of an executor that can run nothing more."""

from concurrent.futures import BrokenExecutor

from bidwire_shared.errors import ClusterError


class BrokenExecutorError(ClusterError, BrokenExecutor):
    """No worker can start, or they were terminated."""


def copy_of(error: ClusterError) -> ClusterError:
    """To raise in one more place, since each raising adds to an exception's traceback."""
    copy = type(error)(error.message, error.code)
    copy.__cause__ = error.__cause__
    return copy
