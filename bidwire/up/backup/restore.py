"""Makes a backup this machine's cluster, ready for `up`."""

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from bidwire.home.discovery import ACCESS_VERSION
from bidwire.home.folder import home, private_folder, up_folder
from bidwire.home.stored import Versioned
from bidwire.local.access.access_list import AccessList
from bidwire.local.nats import listening
from bidwire.up import last_flags, plan
from bidwire.up.backup.file import CONFIG_NAME, KEY_NAME, Header, PrivateFile, damaged, newer, read_parts
from bidwire.up.backup.private_server import private_server
from bidwire.up.last_flags import Flags, LastFlags
from bidwire.up.ownership import Lock, end_servers
from bidwire_requester.state.durable import State
from bidwire_requester.store.export import Message
from bidwire_requester.store.refill import refill_store
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.units import format_size
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.durable import sync_folder, write_whole
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MALFORMED

_ROSTER_NAME = "access/roster.json"
_KEY_SETTING = re.compile(rb"""^[ \t]*["']?secrets_key["']?[ \t]*=.*\n?""", re.MULTILINE)


class Admitted(msgspec.Struct, frozen=True):
    role: str
    name: str
    admin: bool


class Restoration(msgspec.Struct, frozen=True):
    """As of the backup. `address` is the one in its tokens, and `dropped_flags` do not suit this machine."""

    taken_at: datetime
    address: str
    access: list[Admitted]
    jobs: int
    unfinished_jobs: list[str]
    running_tasks: int
    dropped_flags: list[str]


class _Contents(NamedTuple):
    header: Header
    access: AccessList
    files: dict[str, bytes]


def restore_backup(path: Path) -> Restoration:
    """The cluster's folder appears whole, or not at all."""
    folder = up_folder()
    _refuse_a_cluster(folder)
    if not path.is_file():
        raise InputError(f"{path} is not a file: give one that `bidwire backup` wrote")
    with open(path, "rb") as file:
        contents = _check(file, path)
        draft = private_folder(folder.with_name("up.restoring"))
        with contextlib.closing(Lock(draft)) as lock:
            if not lock.take():
                raise ClusterError(f"another restore is at work in {home()}: wait for it", "busy")
            try:
                _clear(draft)
                _check_room(path, draft)
                messages = (part for part in read_parts(file, path) if isinstance(part, Message))
                with private_server(draft) as address:
                    state = asyncio.run(_refill(address, contents.header, messages))
                dropped = _write_settings(draft, folder, contents)
                _put_in_place(draft, folder)
            except BaseException:
                shutil.rmtree(draft, ignore_errors=True)
                raise
    return _report(contents, state, dropped)


def _refuse_a_cluster(folder: Path) -> None:
    # A requester for a NATS server of one's own keeps only its key here, without which its secrets are lost.
    if any((folder / name).exists() for name in (_ROSTER_NAME, "nats/jetstream", KEY_NAME)):
        raise ClusterError(
            f"{home()} already has a cluster, and a restore overwrites none: set another BIDWIRE_HOME, or"
            f" stop that cluster and move {folder} away",
            "cluster_exists",
        )


def _check(file: BinaryIO, path: Path) -> _Contents:
    header, files = None, {}
    for part in read_parts(file, path):
        if isinstance(part, Header):
            header = part
        elif isinstance(part, PrivateFile):
            files[part.name] = part.data
    assert header, "read_parts checks it"
    try:
        version = msgspec.json.decode(roster := files.get(_ROSTER_NAME, b""), type=Versioned).version
        if version > ACCESS_VERSION or header.flags.version > last_flags.VERSION:
            raise newer(path)
        return _Contents(header, msgspec.json.decode(roster, type=AccessList), files)
    except MALFORMED:
        raise damaged(path, "it does not say who has access") from None


def _clear(draft: Path) -> None:
    """Of what a restore that was killed has left."""
    end_servers(draft)
    for path in draft.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != "lock":
            path.unlink()


def _check_room(path: Path, draft: Path) -> None:
    if (needed := path.stat().st_size) > (free := shutil.disk_usage(draft).free):
        raise ClusterError(
            f"the backup needs {format_size(needed)}, and the disk of {home()} has {format_size(free)}"
            " free: make room, or set another BIDWIRE_HOME",
            "disk_full",
        )


async def _refill(address: Address, header: Header, messages: Iterable[Message]) -> State:
    connection = Connection(address)
    try:
        await connection.open()
        return await refill_store(connection, Subjects(header.prefix), messages, header.taken_at)
    finally:
        await connection.close()


def _write_settings(draft: Path, folder: Path, contents: _Contents) -> list[str]:
    """Gives the remembered flags that it left out."""
    header, files = contents.header, dict(contents.files)
    is_same_place = (header.machine, header.home) == (machine_id(), str(folder))
    flags: Flags = {}
    dropped = []
    for flag, values in header.flags.flags.items():
        kept = [value for value in values if _suits(flag, value, is_same_place)]
        dropped += [f"{flag}={value}" for value in values if value not in kept]
        if kept or not values:
            flags[flag] = kept
    if CONFIG_NAME in files:
        # The key comes back in its usual place, wherever it was.
        files[CONFIG_NAME] = _KEY_SETTING.sub(b"", files[CONFIG_NAME])
        flags["--config"] = [str(folder / CONFIG_NAME)]
    (draft / "access").mkdir(0o700)
    for name, data in files.items():
        write_whole(draft / name, data)
    remembered = LastFlags(last_flags.VERSION, flags, header.flags.variables)
    write_whole(draft / last_flags.up_path().name, msgspec.json.encode(remembered))
    plan.write_plan(draft, plan.Plan(plan.VERSION, header.port, "text", []))
    return dropped


def _suits(flag: str, value: str, is_same_place: bool) -> bool:
    if is_same_place:
        return True
    if flag in ("--listen", "--metrics-host"):
        try:
            listening.resolve(value)
        except InputError:
            return False
    if flag in ("--shared-path", "--allow-path"):
        return os.path.isdir(value)
    return flag not in ("--state-dir", "--volume")  # The old cluster's node may still have them.


def _put_in_place(draft: Path, folder: Path) -> None:
    for parent, _, names in os.walk(draft):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            sync_folder(path)
    # An `up` that never got as far as a cluster leaves its lock and its flags.
    with contextlib.closing(Lock(private_folder(folder))) as lock:
        if not lock.take():
            raise ClusterError(f"a cluster has started in {home()} meanwhile", "cluster_exists")
        _refuse_a_cluster(folder)
        shutil.rmtree(folder)
        draft.rename(folder)
    sync_folder(folder.parent)


def _report(contents: _Contents, state: State, dropped: list[str]) -> Restoration:
    access = contents.access
    return Restoration(
        taken_at=datetime.fromtimestamp(contents.header.taken_at, UTC),
        address=access.public_url,
        access=[
            Admitted("owner", access.builtin.owner_name, True),
            *(Admitted(one.role, one.name, one.admin) for one in access.members),
        ],
        jobs=len(state.jobs),
        unfinished_jobs=[job.id for job in state.jobs.values() if job.ended_at is None],
        running_tasks=sum(map(len, state.live.values())),
        dropped_flags=dropped,
    )
