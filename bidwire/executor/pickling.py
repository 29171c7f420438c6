"""Pickles calls, and unpickles their outcomes.

Plain cloudpickle gives each function that it sends a private copy of its globals. Then a call would not see
the model that the initializer has put into one. So here the functions of `__main__` share their globals on
a worker, and whatever the initializer uses is sent with it alone, and is the worker's from then on.
"""

import contextlib
import dis
import functools
import io
import linecache
import marshal
import operator
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from bidwire.executor.remote.calls import Outcome
from bidwire_shared.errors import ClusterError

# The last version that gives the same bytes for the same code each time.
_STEADY_MARSHAL = 2
_CACHED = type(functools.cache(int))
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a worker raised."""


class _Namespace(NamedTuple):
    """Globals that a worker keeps in `module`. Those that are `its_own` are not sent again."""

    module: str
    here: dict[str, Any]
    its_own: set[str]


class _Evaluated(NamedTuple):
    """Is unpickled as `function(*arguments)`."""

    function: Callable[..., object]
    arguments: tuple[object, ...]


_NOTE_CLASS = _Evaluated(getattr, (_Evaluated(__import__, ("bidwire_worker",)), "note_clients_class"))


class Pickled(NamedTuple):
    """A function that is pickled once for many calls."""

    data: bytes


class Pickling:
    """For one executor. Raises whatever pickling the initializer does."""

    def __init__(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        main = vars(sys.modules["__main__"])
        self._namespaces = {id(main): _Namespace("__main__", main, set())}
        # A result only names such a class, so it must last.
        self._sent_classes: set[type] = set()
        self._workers_classes: set[type] = set()
        self._used: list[FunctionType] | None = []
        self.initializer = self.dumps((initializer, initargs))
        for function in self._used:
            its_own = self._namespaces[id(function.__globals__)].its_own
            its_own.update(_global_names(function.__code__, function.__globals__))
        self._workers_classes, self._used = set(self._sent_classes), None

    @property
    def namespaces(self) -> list[str]:
        return [namespace.module for namespace in self._namespaces.values()]

    def dumps(self, value: object) -> bytes:
        _Pickler(file := io.BytesIO(), self).dump(value)
        return file.getvalue()

    def _by_value(self, sent: object, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        """Changes cloudpickle's recipe for a function or a class that a worker cannot import."""
        if not isinstance(sent, FunctionType):
            assert isinstance(sent, type)
            self._sent_classes.add(sent)
            # The recipe's first part finds a class that the worker has, and the rest sets its attributes.
            noted = operator.call, (_NOTE_CLASS, _Evaluated(*reduced[:2]))
            return noted if sent in self._workers_classes else (*noted, *reduced[2:])
        if self._used is not None:
            self._used.append(sent)
            new = _Namespace(f"bidwire_globals_{len(self._namespaces)}", sent.__globals__, set())
            self._namespaces.setdefault(id(sent.__globals__), new)
        if not (namespace := self._namespaces.get(id(sent.__globals__))):
            return reduced
        make, (code, of_module, *others), (attributes, slots), *rest = reduced
        used = (of_module | slots["__globals__"]).items()
        slots["__globals__"] = {name: value for name, value in used if name not in namespace.its_own}
        shared = _Evaluated(vars, (_Evaluated(__import__, (namespace.module,)),))
        return make, (code, shared, *others), (attributes, slots), *rest


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, pickling: Pickling) -> None:
        super().__init__(file)
        self._pickling = pickling

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Evaluated:
            return value.function, value.arguments
        if type(value) is CodeType:
            # It is quicker than cloudpickle's way, and keeps the file's name for tracebacks.
            with contextlib.suppress(ValueError):
                return marshal.loads, (marshal.dumps(value, _STEADY_MARSHAL),)
        if type(value) is _CACHED and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            # cloudpickle would only name it.
            decorator = _Evaluated(functools.lru_cache, tuple(value.cache_parameters().values()))
            return operator.call, (decorator, value.__wrapped__)
        reduced = super().reducer_override(value)
        has_state = reduced is not NotImplemented and len(reduced) > 2
        return self._pickling._by_value(value, reduced) if has_state else reduced


def unpickled(outcome: Outcome, worker: str) -> tuple[Any, BaseException | None]:
    """The value, or else the exception."""
    if isinstance(outcome, bytes):
        try:
            return pickle.loads(outcome), None
        except BaseException as error:
            error.add_note(f"The call has returned in {worker}, but its result cannot be unpickled here.")
            return None, error
    data, text = outcome
    try:
        raised = pickle.loads(data)
    except BaseException:
        raised = None
    if not isinstance(raised, BaseException):
        said = f"the call raised an exception that cannot be brought here: {last_words(text)}"
        raised = ClusterError(said, "call_failed")
    raised.__cause__ = remote_traceback(text, worker)
    return None, raised


def remote_traceback(text: str, worker: str) -> RemoteTraceback:
    return RemoteTraceback(f"in {worker}\n{_with_source(text).rstrip()}")


def last_words(traceback: str) -> str:
    """The exception's name and message, which follow the last frame."""
    return re.split(r"^  File .*\n(?:    .*\n)*", traceback, flags=re.MULTILINE)[-1].strip()


def _global_names(code: CodeType, defined: dict[str, Any]) -> Iterator[str]:
    """Those that have a value here, or get one there."""
    for step in dis.get_instructions(code):
        if step.opname == "STORE_GLOBAL" or (step.opname == "LOAD_GLOBAL" and step.argval in defined):
            yield step.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant, defined)


def _with_source(traceback: str) -> str:
    """A worker has no source for a script or a notebook's cell."""

    def filled(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return _FRAME_WITHOUT_SOURCE.sub(filled, traceback)
