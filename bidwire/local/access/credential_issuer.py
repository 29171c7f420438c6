"""Lets nodes and clients into the cluster of `bidwire up`, and puts them out, while its server runs."""

import asyncio
import contextlib
import fcntl
import math
import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from bidwire.home import tokens
from bidwire.home.discovery import ACCESS_VERSION, IF_ACCESS_DAMAGED, record_cluster, record_path
from bidwire.home.folder import home
from bidwire.home.stored import read_stored
from bidwire.local.access.access_list import AccessList, Former
from bidwire.local.nats import nats_server
from bidwire.local.nats.accounts import Member, accounts_config, new_builtin_users, new_password, quoted
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.protocol.api import AccessChanged
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import try_entering
from bidwire_shared.transport.credentials import Credentials, tombstone_of

_RELOAD_S = 30.0
_SIGNAL_AGAIN_S = 2.0
_MAX_TOMBSTONES = 1000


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

    def daemon_address(self, access: AccessList, credentials: Credentials) -> Address:
        """On loopback, a daemon of this user does without TLS, which would add a tenth to a short task."""
        address = access.address(credentials)
        return address if access.has_tls else replace(address, server_folder=str(self.server_folder))

    def stored_access_list(self) -> AccessList | None:
        return read_stored(self._list_path, AccessList, ACCESS_VERSION, IF_ACCESS_DAMAGED)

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
                ACCESS_VERSION, url, url, prefix, new_builtin_users(user_name())
            )
            access = replace(access, url=url, public_url=public_url, prefix=prefix, loopback_tls=True)
            if not (access.authority and self._certificate.exists()):
                from bidwire.local.access.authority import make_certificate

                passwords = [member.password for member in access.members]
                access = replace(access, authority=make_certificate(self._certificate, passwords))
            self._store(access := _with_expiries(access))
        return access

    def add_member(
        self,
        role: Literal["node", "client"],
        name: str,
        admin: bool = False,
        invited: bool = False,
        lifetime_s: float | None = None,
        launched: bool = False,
    ) -> tuple[AccessList, Member]:
        """A member who is there already keeps the password, so that nobody is cut off by a repeat."""
        self.access_list()
        with self._locked():
            access = self.access_list()
            if role == "client" and not admin and name == access.builtin.owner_name:
                # The two would share their subjects, on which the owner is told everyone's secrets.
                raise InputError(
                    f"{name!r} started this cluster, so a client of that name is an admin:"
                    " add --admin if it is you, or choose another name"
                )
            if known := access.member(role, name):
                _check_repeat(known, admin, lifetime_s)
                member = replace(known, invited=known.invited or invited)
            else:
                member = _fresh(Member(role, name, "", admin, invited, launched), lifetime_s)
            access = access.having(member)
            if invited and not (known and known.invited):
                access = access.noting("invite", member)
            self._store(access)
            self._enforce(access.address(member.credentials), welcome=True, changed=not known)
        return access, member

    def renew_member(self, role: str, name: str, lifetime_s: float | None) -> tuple[AccessList, Member]:
        """A new password in place of the old one. Without `lifetime_s`, it lasts as long as that did."""
        with self._locked():
            access = self.access_list()
            if not (old := access.member(role, name)):
                raise InputError(f"the {role} {name!r} has just been revoked", "not_found")
            member = _fresh(old, lifetime_s or old.lifetime_s)
            access = access.having(member).noting("renew", member)
            self._store(access)
            self._enforce(access.address(member.credentials), welcome=True, changed=True)
        return access, member

    def renew_owner(self) -> None:
        """The requester's password changes too if the cluster is down, since a running one needs its own."""
        self.access_list()
        with self._locked():
            access = self.access_list()
            builtin = new_builtin_users(access.builtin.owner_name)
            if nats_server.is_running(self.server_folder):
                builtin = replace(builtin, requester_password=access.builtin.requester_password)
            access = replace(access, builtin=builtin)
            self._store(access := access.noting("renew", Member("client", builtin.owner_name, "", True)))
            if record_path().exists():
                record_cluster(access.address(builtin.owner))
            self._enforce(access.address(builtin.owner), welcome=True, changed=True)

    def remove_member(
        self, name: str, role: str | None = None, keep_jobs: bool = False, noted: bool = True
    ) -> list[Member]:
        """Those who had this name: a node, a client, both or none. The autoscaler's are not `noted`."""
        self.access_list()
        with self._locked():
            access = self.access_list()
            leaving = [one for one in access.members if one.name == name and role in (None, one.role)]
            if leaving:
                rest = replace(access, members=[one for one in access.members if one not in leaving])
                for member in leaving if noted else ():
                    rest = _noting_revocation(rest, member, keep_jobs)
                # The access list changes last, so that a revocation that failed can be repeated.
                self._write_config(rest)
                self._enforce(access.address(leaving[0].credentials), welcome=False, changed=True)
                self._store(rest)
        return leaving

    def admit(self, node: str) -> dict[str, str]:
        access, member = self.add_member("node", node, launched=True)
        return {tokens.VARIABLE: access.token(member).encode()}

    def revoke(self, node: str) -> None:
        self.remove_member(node, "node", noted=False)

    def expire(self) -> None:
        """Cut off those whose tokens have expired."""
        if self.access_list().due:
            with self._locked():
                if due := (access := self.access_list()).due:
                    self._write_config(access := _with_expiries(access))
                    self._enforce(access.address(due[0].credentials), welcome=False, changed=True)
                    self._store(access)

    def mark_delivered(self, changes: list[AccessChanged]) -> None:
        with self._locked():
            access = self.access_list()
            if (pending := [one for one in access.pending if one not in changes]) != access.pending:
                self._store(replace(access, pending=pending))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with open(self._folder / "lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise ClusterError(f"cannot change who may join, in {self._folder}: {error}", "system") from None

    def _store(self, access: AccessList) -> None:
        write_whole(self._list_path, msgspec.json.encode(replace(access, version=ACCESS_VERSION)))
        self._write_config(access)

    def _write_config(self, access: AccessList) -> None:
        members = (one.credentials for one in access.members if not one.expired)
        tombstones = [one.tombstone for one in access.former if one.tombstone][-_MAX_TOMBSTONES:]
        text = accounts_config(access.prefix, access.builtin, members, tombstones)
        if access.offers_tls:
            pem = quoted(str(self._certificate))
            text += f"tls {{ cert_file: {pem}, key_file: {pem}, timeout: 10 }}\n"
            if not access.has_tls:
                # On loopback, TLS only proves the server, and it is for the client to ask for that.
                text += "allow_non_tls: true\n"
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


def _fresh(member: Member, lifetime_s: float | None) -> Member:
    lifetime_s = None if lifetime_s == math.inf else lifetime_s
    expires_at = None if lifetime_s is None else time.time() + lifetime_s
    return replace(
        member, password=new_password(), lifetime_s=lifetime_s, expires_at=expires_at, expired=False
    )


def _check_repeat(known: Member, admin: bool, lifetime_s: float | None) -> None:
    who, renew = f"the {known.role} {known.name!r}", f"`bidwire renew {shlex.quote(known.name)}"
    if known.admin != admin:
        raise InputError(
            f"{who} is already invited {'with' if known.admin else 'without'}"
            " --admin: `bidwire revoke` it first, with --keep-jobs, to change that"
        )
    if known.has_expired:
        raise InputError(f"the token of {who} has expired: {renew}` prints a new one")
    if lifetime_s not in (None, known.lifetime_s or math.inf):
        raise InputError(f"{who} has credentials already: {renew} --expires DURATION` replaces them")


def _with_expiries(access: AccessList) -> AccessList:
    for member in access.due:
        access = access.having(replace(member, expired=True)).noting("expire", member)
    return access


def _noting_revocation(access: AccessList, member: Member, keep_jobs: bool) -> AccessList:
    tombstone = tombstone_of(member.password) if member.role == "node" else ""
    former = Former(member.role, member.name, time.time(), tombstone)
    return replace(access, former=[*access.former, former]).noting("revoke", member, keep_jobs)


def _is_welcome(address: Address) -> bool | None:
    """None if the server does not say."""
    try:
        asyncio.run(try_entering(address, insists=False))
    except ClusterError as error:
        return False if error.code == "refused" else None
    return True
