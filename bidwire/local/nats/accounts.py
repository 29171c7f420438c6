"""The accounts and permissions of a closed cluster, as nats-server reads them.

NATS checks where a message is published, but not where it asks for its reply, and JetStream obeys
whatever arrives on its subjects. So nodes and clients are in an account that has no JetStream at all.
"""

import os
import time
from collections.abc import Iterable
from typing import Literal

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.transport.credentials import Credentials
from bidwire_shared.wire import Name, Wire

# No other user can have these names: a member's starts with its role, and the owner's has no dot.
_REQUESTER, _STORE = "requester.work", "requester.store"
_MAX_NAME = 253
_NO_RIGHTS = ', permissions { publish: { deny: [">"] }, subscribe: { deny: [">"] } }'


class Member(Wire):
    """A node or a client. One that is `invited`, or `launched` by the autoscaler, was given a token.

    That lasts for `lifetime_s` from each renewal. It is `expired` once the server has been told so.
    """

    role: Literal["node", "client"]
    name: Name
    password: str
    admin: bool = False
    invited: bool = False
    launched: bool = False
    lifetime_s: float | None = None
    expires_at: float | None = None
    expired: bool = False

    def __repr__(self) -> str:
        return f"Member({self.role!r}, {self.name!r}, admin={self.admin})"

    @property
    def has_expired(self) -> bool:
        return self.expired or (self.expires_at is not None and self.expires_at <= time.time())

    @property
    def credentials(self) -> Credentials:
        user = f"{self.role}.{subject_id(self.name)}"
        return Credentials(self.name, self.role, self.admin, user, self.password)


class BuiltinUsers(Wire):
    """Who is there from the start: the user who started the cluster, and its requester."""

    owner_name: str
    owner_password: str
    requester_password: str

    def __repr__(self) -> str:
        return f"BuiltinUsers({self.owner_name!r})"

    @property
    def owner(self) -> Credentials:
        return Credentials(self.owner_name, "client", True, subject_id(self.owner_name), self.owner_password)

    @property
    def requester(self) -> Credentials:
        store = Credentials(user=_STORE, password=self.requester_password)
        return msgspec.structs.replace(store, role="requester", user=_REQUESTER, store=store)


def member_name(typed: str) -> str:
    name = typed.strip()
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InputError(f"a name is 1 to {_MAX_NAME} characters, on one line: {name[:60]!r} is not")
    return name


def new_password() -> str:
    return os.urandom(24).hex()


def new_builtin_users(owner: str) -> BuiltinUsers:
    return BuiltinUsers(owner, new_password(), new_password())


def accounts_config(
    prefix: str, builtin: BuiltinUsers, members: Iterable[Credentials], tombstones: Iterable[str] = ()
) -> str:
    """A node with no name may act as any node. A tombstone can connect, and do nothing else."""
    subjects = Subjects(prefix)
    users = [
        _user(builtin.requester),
        *(_user(one, _permissions(subjects, one)) for one in (builtin.owner, *members)),
        *(_user(Credentials(user=one, password=one), _NO_RIGHTS) for one in tombstones),
    ]
    return (
        # The default of two seconds is too short for a client on a loaded machine.
        "authorization { timeout: 10 }\n"
        "accounts {\n"
        f"  STORE {{ jetstream: enabled, users: [{_user(builtin.requester.for_store())}] }}\n"
        "  WORK { users: [\n" + "".join(f"    {user}\n" for user in users) + "  ] }\n"
        "}\n"
    )


def quoted(text: str) -> str:
    """The configuration's strings are not JSON's: they have no \\u, and take any other byte as it is."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _permissions(subjects: Subjects, member: Credentials) -> str:
    own, prefix = subject_id(member.name) if member.name else "*", subjects.prefix
    if member.role == "node":
        publish, hear = [f"{prefix}.up.{own}.>"], f"{prefix}.down.{own}.>"
    else:
        publish, hear = [subjects.api(own), subjects.client_files(own)], f"{subjects.client_inbox(own)}.>"
        publish += [subjects.admin(own)] if member.admin else []
    allowed = f'publish: [{", ".join(map(quoted, publish))}], subscribe: ["{hear}", "{prefix}.all.>"]'
    return f", permissions {{ {allowed} }}"


def _user(credentials: Credentials, more: str = "") -> str:
    assert credentials.user and credentials.password
    return f"{{ user: {quoted(credentials.user)}, password: {quoted(credentials.password)}{more} }}"
