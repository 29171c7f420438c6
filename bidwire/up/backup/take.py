"""Writes this machine's cluster, running or stopped, to one file."""

import asyncio
import contextlib
import os
import re
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

from bidwire.home.folder import home, up_folder
from bidwire.local.access.access_list import AccessList
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.nats import nats_server
from bidwire.up.backup import file
from bidwire.up.backup.file import CONFIG_NAME, KEY_NAME, PRIVATE_NAME, Header, PrivateFile, Writer
from bidwire.up.backup.private_server import private_server
from bidwire.up.daemons import known_daemons
from bidwire.up.last_flags import LastFlags, last_up_flags
from bidwire.up.ownership import Lock
from bidwire.up.plan import read_plan
from bidwire_requester.store.envelopes import FORMAT
from bidwire_requester.store.export import export_store
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.version import VERSION


def take_backup(path: Path) -> int:
    """Gives the file's size. It replaces an earlier backup, and no other file."""
    folder = up_folder()
    issuer, plan = LocalIssuer(folder), read_plan(folder)
    if not (access := issuer.stored_access_list()):
        raise ClusterError(
            f"`bidwire up` has started no cluster for {home()}: take the backup as the user and on the"
            " machine that ran it. With a NATS server of your own, back up its streams with its own tools",
            "no_cluster",
        )
    _refuse_an_open_folder(path.resolve(), access)
    flags = last_up_flags()
    header = Header(
        FORMAT,
        VERSION,
        time.time(),
        machine_id(),
        str(folder),
        access.prefix,
        plan.port if plan else 0,
        flags,
    )
    try:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or file.is_backup(path))):
            raise InputError(f"{path} exists and is not a backup: name a new file")
        with file.writing(path.resolve()) as writer, _store_address(folder, access) as address:
            writer.add(header)
            # Before the journal, since a change of access waits there until the journal has it.
            for part in (*_access_files(issuer), *_settings_files(folder, flags)):
                writer.add(part)
            asyncio.run(_export(address, Subjects(access.prefix), writer))
        return path.stat().st_size
    except OSError as error:
        raise ClusterError(f"cannot write the backup {path}: {error.strerror}", "system") from None


def _refuse_an_open_folder(path: Path, access: AccessList) -> None:
    """Without root, others' tasks run as this user, and only their confinement keeps them from a file."""
    if os.geteuid() == 0 or all(one.admin or one.role == "node" for one in access.members):
        return
    hidden = [Path(one).resolve() for one in (home(), os.path.expanduser("~"))]
    for daemon in known_daemons():
        for flag in ("--shared-path", "--allow-path"):
            for folder in (Path(one).resolve() for one in daemon.flags.get(flag, []) if one.strip()):
                is_hidden = any(path.is_relative_to(one) and folder in one.parents for one in hidden)
                if path.is_relative_to(folder) and not is_hidden:
                    raise InputError(
                        f"{flag} opens {folder} to everyone's tasks, and a backup has the cluster's keys:"
                        " write it somewhere else"
                    )


@contextlib.contextmanager
def _store_address(folder: Path, access: AccessList) -> Iterator[Address]:
    with contextlib.closing(Lock(folder)) as lock:
        if lock.take() and not nats_server.is_running(folder / "nats"):
            with private_server(folder) as address:
                yield address
            return
    yield access.address(access.builtin.requester).for_store()


async def _export(address: Address, subjects: Subjects, writer: Writer) -> None:
    connection = Connection(address)
    try:
        await connection.open()
        await export_store(connection, subjects, writer)
    finally:
        await connection.close()


def _access_files(issuer: LocalIssuer) -> Iterator[PrivateFile]:
    """Without the server's settings, which name this folder and which `up` writes anew."""
    for path in sorted(issuer.config_path.parent.iterdir()):
        name = f"access/{path.name}"
        is_passing = path == issuer.config_path or path.name == "lock" or path.suffix == ".new"
        if not is_passing and path.is_file() and re.match(PRIVATE_NAME, name):
            yield PrivateFile(name, _read(path))


def _settings_files(folder: Path, flags: LastFlags) -> Iterator[PrivateFile]:
    key = folder / KEY_NAME
    for config in map(Path, flags.flags.get("--config", [])):
        yield PrivateFile(CONFIG_NAME, data := _read(config))
        try:
            named = tomllib.loads(data.decode()).get("secrets_key")
        except ValueError as error:
            raise InputError(f"{config} cannot be read, so the cluster would not start: {error}") from None
        key = config.parent / Path(str(named)).expanduser() if named else key
    if key.exists():
        yield PrivateFile(KEY_NAME, _read(key))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ClusterError(f"cannot read {path}, which a backup needs: {error.strerror}", "system") from None
