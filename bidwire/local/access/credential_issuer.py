"""Lets nodes and clients into the cluster of `bidwire up`, and puts them out, while its server runs."""

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from bidwire.home import tokens
from bidwire.home.folder import home
from bidwire.home.stored import read_stored
from bidwire.local.access.access_list import VERSION, AccessList
from bidwire.local.nats import nats_server
from bidwire.local.nats.accounts import Member, accounts_config, new_builtin_users, new_password, quoted
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import try_entering

_RELOAD_S = 30.0
_SIGNAL_AGAIN_S = 2.0


class LocalIssuer:
    """`folder` is the cluster's, with the server's in `nats`.

    A change is in force when its call returns, or from the server's start if none runs.
    """

    def __init__(self, folder: Path) -> None:
        self.server_folder, self._folder = folder / "nats", folder / "access"
        self._list_path = self._folder / "roster.json"
        self._certificate = self._folder / "server.pem"
        self.config_path = self._folder / "accounts.conf"

    def is_at(self, url: str) -> bool:
        access = self.stored_access_list()
        return access is not None and Address(access.url).is_at(url)

    def stored_access_list(self) -> AccessList | None:
        if_damaged = "restore it, or remove it, run `bidwire up` and invite everyone again"
        return read_stored(self._list_path, AccessList, VERSION, if_damaged)

    def access_list(self) -> AccessList:
        if access := self.stored_access_list():
            return access
        raise ClusterError(
            f"`bidwire up` has started no cluster for {home()}: do this as the user and on the machine that"
            " ran it. With a NATS server of your own, change the users in its configuration",
            "no_cluster",
        )

    def prepare(self, url: str, public_url: str, prefix: str) -> AccessList:
        """Before the server starts. Passwords, members and the authority stay as they were."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._locked():
            access = self.stored_access_list() or AccessList(
                VERSION, url, url, prefix, new_builtin_users(user_name())
            )
            access = replace(access, url=url, public_url=public_url, prefix=prefix)
            if access.has_tls and not (access.authority and self._certificate.exists()):
                from bidwire.local.access.authority import make_certificate

                access = replace(access, authority=make_certificate(self._certificate))
            self._store(access)
        return access

    def add_member(
        self, role: Literal["node", "client"], name: str, admin: bool = False, invited: bool = False
    ) -> tuple[AccessList, Member]:
        """A member who is there already keeps the password, so that nobody is cut off by a repeat."""
        self.access_list()
        member = Member(role, name, new_password(), admin, invited)
        with self._locked():
            access = self.access_list()
            if role == "client" and not admin and name == access.builtin.owner_name:
                # The two would share their subjects, on which the owner is told everyone's secrets.
                raise InputError(
                    f"{name!r} started this cluster, so a client of that name is an admin:"
                    " add --admin if it is you, or choose another name"
                )
            others = []
            for known in access.members:
                if (known.role, known.name) != (role, name):
                    others.append(known)
                elif known.admin == admin:
                    member = replace(known, invited=known.invited or invited)
                else:
                    raise InputError(
                        f"the client {name!r} is already invited {'with' if known.admin else 'without'}"
                        " --admin: `bidwire revoke` it first, to change that"
                    )
            is_new = len(others) == len(access.members)
            access = replace(access, members=[*others, member])
            self._store(access)
            self._enforce(access.address(member.credentials), welcome=True, changed=is_new)
        return access, member

    def remove_member(self, name: str, role: str | None = None) -> list[Member]:
        """Those who had this name: a node, a client, both or none."""
        self.access_list()
        with self._locked():
            access = self.access_list()
            leaving = [one for one in access.members if one.name == name and role in (None, one.role)]
            if leaving:
                rest = replace(access, members=[one for one in access.members if one not in leaving])
                # The access list changes last, so that a revocation that failed can be repeated.
                self._write_config(rest)
                self._enforce(access.address(leaving[0].credentials), welcome=False, changed=True)
                self._store(rest)
        return leaving

    def admit(self, node: str) -> dict[str, str]:
        access, member = self.add_member("node", node)
        return {tokens.VARIABLE: access.token(member).encode()}

    def revoke(self, node: str) -> None:
        self.remove_member(node, "node")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with open(self._folder / "lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise ClusterError(f"cannot change who may join, in {self._folder}: {error}", "system") from None

    def _store(self, access: AccessList) -> None:
        write_whole(self._list_path, msgspec.json.encode(access))
        self._write_config(access)

    def _write_config(self, access: AccessList) -> None:
        text = accounts_config(access.prefix, access.builtin, (one.credentials for one in access.members))
        if access.has_tls:
            pem = quoted(str(self._certificate))
            text += f"tls {{ cert_file: {pem}, key_file: {pem}, timeout: 10 }}\n"
        write_whole(self.config_path, os.fsencode(text))

    def _enforce(self, address: Address, welcome: bool, changed: bool) -> None:
        """A reload has no answer, so the proof is to try the credentials."""
        deadline, signal_at = time.monotonic() + _RELOAD_S, 0.0
        while changed or _is_welcome(address) is not welcome:
            if not nats_server.is_running(self.server_folder):
                return
            if time.monotonic() >= signal_at and nats_server.reload(self.server_folder):
                signal_at, changed = time.monotonic() + _SIGNAL_AGAIN_S, False
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"NATS has not taken up the change after {_RELOAD_S:g}s: see nats.log in"
                    f" {self._folder.parent}, and try again",
                    "no_answer",
                )
            time.sleep(0.01)


def _is_welcome(address: Address) -> bool | None:
    """None if the server does not say."""
    try:
        asyncio.run(try_entering(address, insists=False))
    except ClusterError as error:
        return False if error.code == "refused" else None
    return True
