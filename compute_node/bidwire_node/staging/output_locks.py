"""Keeps tasks that would write one output in a caller's folder or a workdir from running at once.

A task's claim is a file in each folder of claims that its rivals would look in: the machine's, and one on
each shared path that holds an output. It is written first and the others are read then, so of two rivals
at least one sees the other. A shell renews it for as long as the agent or the keeper lives, which a lock
held by either could not do, and which other machines can see.
"""

import contextlib
import hashlib
import math
import os
import random
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.tree import send_signal
from bidwire_node.keeper.protocol import Identity
from bidwire_shared.files import safe_paths
from bidwire_shared.model.units import format_duration, quoted
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import MALFORMED, Wire, encode

MACHINE_CLAIMS = Path("/var/tmp/bidwire-claims-1")
SHARED_CLAIMS = ".bidwire-claims-1"
# A claim that is not renewed gives its agent this long to come back and publish.
LAPSES_S = 600.0
# Towards a later attempt of its own task, which shows that the cluster has given it up.
_LAPSES_FOR_RETRY_S = 10.0
# Added to the name of a lapsed claim when a rival goes ahead, so that its agent learns of that.
_TAKEN = ".taken"
# In the attempt's private folder: the paths of its claim's files.
_INDEX = "claim-1"
_MAX_CLAIM_BYTES = 2**20
_TRIES = 3
_RECHECK_S = 30.0
_MAX_WAITS = 4096
_RENEW = """
agent=$1 socket=$2 lock=$3; shift 3
while [ -e "$1" ] && { kill -0 "$agent" || { [ -S "$socket" ] && kill -0 $(cat "$lock"); }; }; do
    touch -ch "$@"; sleep 2
done
"""


class Claimed(Exception):
    """Another task has one of the outputs. The message says which, for the job's owner."""


class _Claim(Wire, tag="claim-1"):
    """`outputs` are hashes of the real paths, since others can read this, and `above` those of their folders.

    `private` is the attempt's private folder on `machine`.
    """

    job: str
    index: int
    number: int
    machine: str
    private: bytes
    outputs: frozenset[bytes]
    above: frozenset[bytes]


class _Rival(NamedTuple):
    """`silent_s` is the time since its claim was renewed."""

    file: Path
    claim: _Claim
    silent_s: float
    lapses_s: float


class _Wait(NamedTuple):
    """Why a job's task could not start at the monotonic time `since`."""

    rival: _Rival
    reason: str
    since: float


class Claims:
    """An attempt is named by its private folder."""

    def __init__(self, state_dir: Path, shared_paths: Iterable[Path]) -> None:
        self._layout, self._shared_paths = Layout(state_dir), tuple(shared_paths)
        self._renewers: dict[Path, subprocess.Popen[bytes]] = {}
        self._turn = anyio.Lock()
        self._waits: dict[str, _Wait] = {}

    def obstacle(self, job: str, is_sweep: bool) -> str | None:
        """Why the job's last task could not start, if that still holds. Spares it award after award."""
        if not (wait := self._waits.get(job)):
            return None
        rival, waited_s = wait.rival, time.monotonic() - wait.since
        with contextlib.suppress(OSError):
            silent = time.time() - rival.file.lstat().st_mtime > _LAPSES_FOR_RETRY_S
            if rival.silent_s > _LAPSES_FOR_RETRY_S:
                holds_s = min(rival.lapses_s - rival.silent_s, _RECHECK_S)
            else:
                # A sweep's other tasks may have other outputs.
                holds_s = _LAPSES_FOR_RETRY_S if silent else _RECHECK_S if is_sweep else math.inf
            if waited_s < holds_s:
                return wait.reason
        self._waits.pop(job, None)
        return None

    async def take(self, private: Path, identity: Identity, folder: str, outputs: Sequence[str]) -> None:
        """Raises `Claimed` or `OSError`. Call `release` even then."""
        async with self._turn:
            self._renew(private, await in_thread(self._take, private, identity, folder, outputs))

    async def resume(self, privates: Iterable[Path]) -> None:
        """Go on renewing the claims that an earlier agent took."""
        async with self._turn:
            for private in privates:
                if files := _files_of(private):
                    await in_thread(_touch, files)
                    with contextlib.suppress(OSError):
                        self._renew(private, files)

    async def was_taken(self, private: Path) -> bool:
        files = _files_of(private)
        return bool(files) and await in_thread(any, (os.path.lexists(f"{file}{_TAKEN}") for file in files))

    async def release(self, private: Path) -> None:
        if (renewer := self._renewers.pop(private, None)) and renewer.returncode is None:
            send_signal([-renewer.pid], signal.SIGKILL)
        if _files_of(private):
            await in_thread(drop_claim, private)

    def _renew(self, private: Path, files: list[Path]) -> None:
        layout = self._layout
        renewer = self._renewers[private] = subprocess.Popen(
            ["/bin/sh", "-c", _RENEW, "bidwire-claim", str(os.getpid()), layout.socket, layout.lock, *files],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
        )
        threading.Thread(target=renewer.wait, name="claim-reaper", daemon=True).start()

    def _take(self, private: Path, identity: Identity, folder: str, outputs: Sequence[str]) -> list[Path]:
        paths = {Path(os.path.realpath(Path(folder, safe_paths.plain_name(name)))): name for name in outputs}
        above = {parent for path in paths for parent in path.parents}
        task = identity.job, identity.index, identity.number
        claim = _Claim(*task, machine_id(), os.fsencode(private), _hashes(paths), _hashes(above))
        name = os.urandom(16).hex()
        files = [claims / name for claims in self._claim_folders(above.union(paths))]
        (private / _INDEX).write_bytes(b"\0".join(map(os.fsencode, files)))
        for tries_left in reversed(range(_TRIES)):
            for file in files:
                with safe_paths.create_file(file.parent, name) as written:
                    os.fchmod(written.fileno(), 0o644)
                    written.write(encode(claim))
            rivals = [rival for file in files for rival in _rivals(file, claim)]
            if not (live := next((rival for rival in rivals if rival.silent_s < rival.lapses_s), None)):
                break
            _remove(files)
            if not tries_left:
                output = next(name for path, name in paths.items() if _overlaps(path, live.claim))
                wait = _Wait(live, _why_it_waits(live, output, folder), time.monotonic())
                # Nothing tells the node of a waiting job that is cancelled.
                self._waits = (self._waits if len(self._waits) < _MAX_WAITS else {}) | {identity.job: wait}
                raise Claimed(wait.reason)
            # The rival may be stepping back too.
            time.sleep(random.uniform(0, 0.01))
        for file, *_ in rivals:
            with contextlib.suppress(OSError), safe_paths.open_folder(file.parent, "") as claims:
                os.rename(file.name, file.name + _TAKEN, src_dir_fd=claims, dst_dir_fd=claims)
        return files

    def _claim_folders(self, paths: set[Path]) -> list[Path]:
        """Those on shared paths count whoever made them, since that node may share more than this one."""
        _make(MACHINE_CLAIMS)
        downward = sorted(paths)
        for shared in map(Path.resolve, self._shared_paths):
            for path in downward:
                if path.is_relative_to(shared) and os.access(path, os.W_OK) and path.is_dir():
                    _make(path / SHARED_CLAIMS)
                    break
        found = (path / SHARED_CLAIMS for path in downward)
        return [MACHINE_CLAIMS, *(each for each in found if os.access(each, os.W_OK))]


def drop_claim(private: Path) -> None:
    """Its renewer then ends by itself. Blocks."""
    files = _files_of(private)
    _remove([*files, *(Path(f"{file}{_TAKEN}") for file in files), private / _INDEX])


def _make(claims: Path) -> None:
    """Open to all, since the agents of several users may write one output."""
    with contextlib.suppress(FileExistsError):
        claims.mkdir()
        with safe_paths.open_folder(claims, "") as made:
            os.fchmod(made, 0o777)


def _rivals(own_file: Path, own: _Claim) -> Iterator[_Rival]:
    """The other claims there on any of the same outputs."""
    # By the clock that dates the others.
    claims, now = own_file.parent, own_file.lstat().st_mtime
    for name in set(os.listdir(claims)) - {own_file.name}:
        try:
            with safe_paths.open_file(claims, name) as file:
                age_s = now - os.fstat(file.fileno()).st_mtime
                other = msgspec.msgpack.decode(file.read(_MAX_CLAIM_BYTES), type=_Claim)
        except (OSError, *MALFORMED):
            continue  # It has gone, or its agent is still writing it and will then see this one.
        if other.machine == own.machine and age_s > _LAPSES_FOR_RETRY_S and _is_gone(other.private):
            _remove([claims / name])
        elif not name.endswith(_TAKEN) and (
            own.outputs & other.outputs or own.outputs & other.above or own.above & other.outputs
        ):
            is_retry = (other.job, other.index) == (own.job, own.index) and other.number <= own.number
            yield _Rival(claims / name, other, age_s, _LAPSES_FOR_RETRY_S if is_retry else LAPSES_S)


def _why_it_waits(rival: _Rival, output: str, folder: str) -> str:
    other = f"task {rival.claim.index} of job {rival.claim.job}"
    why = f"{other} also writes {quoted(output, 200)} in {quoted(folder, 200)}, so this one waits for it"
    if rival.silent_s > _LAPSES_FOR_RETRY_S:
        most = format_duration(rival.lapses_s)
        return f"{why}. Its node is down: start it to have that output published, or wait {most} at most"
    return f"{why}. To run them together, give each its own output, or its own folder with --upload"


def _overlaps(path: Path, other: _Claim) -> bool:
    return bool(_hashes([path, *path.parents]) & other.outputs or _hashes([path]) & other.above)


def _hashes(paths: Iterable[Path]) -> frozenset[bytes]:
    return frozenset(hashlib.blake2b(os.fsencode(path), digest_size=12).digest() for path in paths)


def _is_gone(path: bytes) -> bool:
    """Another user's folder, which cannot be looked into, is not."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False


def _files_of(private: Path) -> list[Path]:
    try:
        with open(f"{private}/{_INDEX}", "rb") as index:
            return [Path(os.fsdecode(path)) for path in index.read().split(b"\0") if path]
    except OSError:
        return []


def _touch(files: list[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            os.utime(file, follow_symlinks=False)


def _remove(files: list[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
