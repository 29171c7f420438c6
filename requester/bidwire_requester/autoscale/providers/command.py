"""Runs the user's own three commands. Each reads one JSON object, and `list` and `launch` print JSON."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from datetime import datetime
from typing import IO, Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from bidwire_requester.autoscale.providers import Order, without_cluster_variables
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.config.table import BadKey, Reader, text
from bidwire_requester.provider_calls import Phase, Sighting
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.units import exact_size, quoted
from bidwire_shared.runtime.threads import checkpoint
from bidwire_shared.wire import MALFORMED, Name, Seconds

VERSION = 1
MAX_OUTPUT_BYTES = 16 * 2**20

_T = TypeVar("_T")
_Time = Seconds | Annotated[datetime, Meta(tz=True)] | None


class _Launched(msgspec.Struct, kw_only=True):
    id: Annotated[str, Meta(min_length=1, max_length=253)] | Annotated[int, Meta(ge=0, le=2**63 - 1)]
    state: Phase = "running"
    started_at: _Time = None
    stopped_at: _Time = None
    detail: str = ""

    def sighting(self, node: str) -> Sighting:
        times = (
            at.timestamp() if isinstance(at, datetime) else at for at in (self.started_at, self.stopped_at)
        )
        return Sighting(node, str(self.id), self.state, next(times), next(times), self.detail)


class _Listed(_Launched, kw_only=True):
    node: Name


def _words(value: object) -> tuple[str, ...]:
    """As in a job: a list runs as it is, and a string through the shell."""
    if not isinstance(value, list):
        return ("/bin/sh", "-c", text(value))
    if not value or not all(isinstance(word, str) and "\0" not in word for word in value):
        raise InputError('write the program and its arguments, each in quotes: ["./cloud.py", "list"]')
    return tuple(value)


class Command:
    KEYS: ClassVar[dict[str, Reader]] = dict.fromkeys(("list", "launch", "terminate"), _words)
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    IS_HERE: ClassVar[bool] = False

    def __init__(self, cluster: str, pool: str, settings: Autoscale) -> None:
        self._about = {"version": VERSION, "cluster": cluster, "pool": pool}
        self._settings = settings

    @staticmethod
    def check(settings: Autoscale) -> None:
        for key in Command.KEYS:
            if key not in settings.options:
                raise BadKey(
                    key, "it is missing: this provider needs a command for list, launch and terminate"
                )
            program = settings.options[key][0]
            if not shutil.which(os.path.join(settings.folder, program) if "/" in program else program):
                fix = "check its path, which is relative to this file, and that it is executable"
                raise BadKey(key, f"cannot run {quoted(program, 200)}: {fix}")

    def instances(self) -> list[Sighting]:
        listed = _decode(self._run("list"), list[_Listed])
        return [each.sighting(each.node) for each in listed]

    def launch(self, order: Order) -> Sighting:
        return _decode(self._run("launch", **order._asdict()), _Launched).sighting(order.node)

    def terminate(self, node: str, ids: tuple[str, ...]) -> None:
        for each in ids:
            self._run("terminate", node=node, id=each)

    def _run(self, action: str, **fields: object) -> bytes:
        request = msgspec.json.encode(self._about | {"action": action} | fields) + b"\n"
        return _run(self._settings.options[action], self._settings.folder, request)


def _run(words: tuple[str, ...], folder: str, request: bytes) -> bytes:
    # Files and not pipes, which something that the command leaves running in the background would hold open.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        stdin.write(request)
        stdin.seek(0)
        env = without_cluster_variables()
        process = subprocess.Popen(
            words, stdin=stdin, stdout=out, stderr=err, cwd=folder, env=env, start_new_session=True
        )
        try:
            while process.returncode is None:
                checkpoint()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.05)
                if _size(out) + _size(err) > MAX_OUTPUT_BYTES:
                    raise ClusterError(f"it printed more than the limit of {exact_size(MAX_OUTPUT_BYTES)}")
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if code := process.returncode:
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            last_lines = _contents(err).decode(errors="replace").strip().splitlines()[-3:]
            raise ClusterError(f"it {how}: {' / '.join(last_lines) or 'it gave no reason on stderr'}")
        return _contents(out)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), _size(file), 0)


def _decode(data: bytes, kind: type[_T]) -> _T:
    if not data.strip():
        raise ClusterError('it printed nothing: `list` prints [] for no instances, and `launch` {"id": "…"}')
    try:
        return msgspec.json.decode(data, type=kind)
    except MALFORMED as error:
        raise ClusterError(f"it did not print the JSON that was expected: {error}") from None
