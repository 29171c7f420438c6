"""A worker's loop, and the messages between it and its client.

A message is its length and a pickle of built-in types. The client sends a `Setup` and then `Batch`es, each
once the last is answered in full. The worker sends `Answer`s. The first has the initializer's outcome.
"""

import importlib
import io
import os
import pickle
import struct
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

# For a call's function and arguments together, and for its result.
MAX_PICKLE_BYTES = 2**30
LENGTH = struct.Struct("!Q")

# A result's pickle, or else an exception's pickle and its traceback.
Outcome = bytes | tuple[bytes, str]
_clients_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Setup(NamedTuple):
    """`cloudpickle` has the source of the client's, by module. `namespaces` names modules to make."""

    cloudpickle: dict[str, str]
    paths: list[str]
    namespaces: list[str]
    initializer: bytes


class Batch(NamedTuple):
    """Each call is a function and its arguments. An empty function stands for the one before."""

    calls: list[tuple[bytes, bytes]]
    hand_back_s: float


class Answer(NamedTuple):
    """The `outcomes` are of the batch's next calls. Its last `handed_back` have not started, and will not."""

    outcomes: list[Outcome]
    handed_back: int
    busy_s: float


def framed(message: Setup | Batch | Answer) -> list[bytes]:
    """In parts, so that large data is not copied."""
    parts: list[bytes] = []
    pickle.dump(tuple(message), SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
    return [LENGTH.pack(sum(map(len, parts))) + parts[0], *parts[1:]]


def serve(reader: BinaryIO, writer: BinaryIO) -> None:
    """Until the client's side ends."""

    def receive() -> Any:
        return pickle.load(reader) if reader.read(LENGTH.size) else None

    def send(answer: Answer) -> None:
        writer.writelines(framed(answer))
        writer.flush()

    runner = _Runner(Setup(*receive()))
    send(Answer([runner.initialize()], 0, 0))
    while batch := receive():
        runner.run(Batch(*batch), send)


def note_clients_class(kind: type) -> type:
    """The client's pickles call this for each class that they hold in full."""
    _clients_classes.add(kind)
    return kind


def _result_pickler(base: Any) -> Callable[[object], bytes]:
    """cloudpickle would send the client's class back in full, and so replace its methods there."""

    class Pickler(base):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            reduced = super().reducer_override(value)
            return reduced[:2] if isinstance(value, type) and value in _clients_classes else reduced

    def dumps(value: object) -> bytes:
        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    return dumps


class _Sources:
    """Imports a package from text."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package="." not in name) if name in self._sources else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


class _Runner:
    def __init__(self, setup: Setup) -> None:
        # The client's pickles call cloudpickle's inner functions, so no other version would do.
        sys.meta_path.insert(0, _Sources(setup.cloudpickle))
        self._dumps = _result_pickler(importlib.import_module("cloudpickle").Pickler)
        sys.path[:0] = (os.path.abspath(path) for path in setup.paths if not os.path.isabs(path))
        sys.path += (path for path in setup.paths if os.path.isabs(path) and path not in sys.path)
        sys.modules.update({name: ModuleType(name) for name in setup.namespaces})
        self._globals = [vars(sys.modules[name]) for name in setup.namespaces]
        # Its memo keeps the initializer's classes alive, which are not sent again.
        self._initializer = pickle.Unpickler(io.BytesIO(setup.initializer))
        self._pid = os.getpid()
        self._last_sent = self._loaded_from = b""
        self._loaded: Any = None

    def initialize(self) -> Outcome:
        try:
            function, arguments = self._initializer.load()
            if function is not None:
                function(*arguments)
        except BaseException as error:
            return self._failure(error)
        return b""

    def run(self, batch: Batch, send: Callable[[Answer], None]) -> None:
        waiting: deque[tuple[bytes, bytes]] = deque()
        for function, arguments in batch.calls:
            self._last_sent = function or self._last_sent
            waiting.append((self._last_sent, arguments))
        batch.calls.clear()
        outcomes: list[Outcome] = []
        lock, started = threading.Lock(), time.perf_counter()

        def answer() -> None:
            with lock:
                if outcomes or waiting:
                    send(Answer(outcomes, len(waiting), time.perf_counter() - started))
                outcomes.clear()
                waiting.clear()

        # A call that is longer than was expected must hold up neither results nor other calls.
        timer = threading.Timer(batch.hand_back_s, answer) if len(waiting) > 1 else None
        call: tuple[bytes, bytes] | None = waiting.popleft()
        if timer:
            timer.start()
        while call:
            outcome = self._call(*call)
            if os.getpid() != self._pid:  # The call has forked, and its child has returned too.
                os._exit(0)
            with lock:
                outcomes.append(outcome)
                call = waiting.popleft() if waiting else None
        if timer:
            timer.cancel()
        answer()

    def _call(self, function: bytes, arguments: bytes) -> Outcome:
        try:
            self._load(function)
            args, kwargs = pickle.loads(arguments)
            result = self._dumps(self._loaded(*args, **kwargs))
            if len(result) > MAX_PICKLE_BYTES:
                raise ValueError(too_large("the result takes", len(result)))
        except BaseException as error:
            return self._failure(error)
        return result

    def _load(self, function: bytes) -> None:
        if function is not self._loaded_from:
            self._loaded_from = b""
            self._loaded, self._loaded_from = pickle.loads(function), function
        elif _has_state(self._loaded):
            # That would also reset the globals, in which an earlier call may have kept a model.
            before = [dict(names) for names in self._globals]
            self._loaded = pickle.loads(function)
            for names, kept in zip(self._globals, before, strict=True):
                names.update(kept)

    def _failure(self, error: BaseException) -> Outcome:
        if isinstance(error, ModuleNotFoundError):
            error.add_note(
                f"The worker's Python is {sys.executable} on {os.environ.get('BIDWIRE_NODE')}. Give the"
                ' executor upload="." for modules of your own, and requirements= for packages.'
            )
        below_ours = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, below_ours))
        for form in error, _WithoutInit(error):
            try:
                data = self._dumps(form)
                if len(data) <= MAX_PICKLE_BYTES and (form is not error or _is_same(data, error)):
                    return data, text
            except Exception:
                continue
        return b"", text


class _WithoutInit:
    """pickle calls an exception's class with its `args`, and many a class takes other arguments."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self._error)
        return kind.__new__, (kind, *self._error.args), vars(self._error)


def _has_state(function: object) -> bool:
    """Each call gets its own copy of such a one, or its result would depend on which worker it came to."""
    return type(function) is not FunctionType or bool(
        function.__closure__ and "<locals>" in function.__qualname__
    )


def _is_same(data: bytes, error: BaseException) -> bool:
    """A built-in `__init__` is trusted, since the message may name an object's address."""
    copy = pickle.loads(data)
    return not isinstance(type(error).__init__, FunctionType) or str(copy) == str(error)


def too_large(what: str, size: int) -> str:
    return (
        f"{what} {size:,} bytes when pickled, above the limit of {MAX_PICKLE_BYTES // 2**30}GiB:"
        " pass such data as a file"
    )
