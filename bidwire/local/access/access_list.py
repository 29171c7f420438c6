"""Who may enter the cluster of `bidwire up`, and at which address, as it is stored."""

import os
import time
from typing import Literal

import msgspec
from msgspec.structs import replace

from bidwire.home.stored import Versioned
from bidwire.home.tokens import Token, verifying
from bidwire.local.nats.accounts import BuiltinUsers, Member
from bidwire_shared.protocol.api import AccessChanged
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import Credentials
from bidwire_shared.wire import Wire


class Former(Wire):
    """A member who was revoked `at` that time. A node has a `tombstone`."""

    role: Literal["node", "client"]
    name: str
    at: float
    tombstone: str = ""


class AccessList(Versioned, frozen=True):
    """`url` is for this machine and `public_url` for tokens.

    `loopback_tls` is false while the server is one that release 0.1 started, with TLS only for --listen.
    `pending` are the changes that the journal may not have yet, oldest first.
    """

    url: str
    public_url: str
    prefix: str
    builtin: BuiltinUsers = msgspec.field(name="staff")
    members: list[Member] = []
    authority: bytes = b""
    loopback_tls: bool = False
    former: list[Former] = []
    list_id: str = ""
    last_number: int = 0
    pending: list[AccessChanged] = []

    @property
    def has_tls(self) -> bool:
        """Whether the server insists on it, as it does with --listen."""
        return self.url.startswith("tls://")

    @property
    def offers_tls(self) -> bool:
        return self.has_tls or self.loopback_tls

    @property
    def token_nodes(self) -> frozenset[str]:
        return frozenset(
            one.name for one in self.members if one.role == "node" and (one.invited or one.launched)
        )

    @property
    def due(self) -> list[Member]:
        """Those whose tokens have expired, and whom the server still lets in."""
        return [one for one in self.members if one.has_expired and not one.expired]

    def member(self, role: str, name: str) -> Member | None:
        return next((one for one in self.members if (one.role, one.name) == (role, name)), None)

    def address(self, credentials: Credentials) -> Address:
        return verifying(Address(self.url, self.prefix, credentials), self._authority)

    def token(self, member: Member) -> Token:
        user = str(member.credentials.user)
        identity = (member.role, member.name, user, member.password, member.admin)
        return Token(self.public_url, self.prefix, *identity, self._authority, member.expires_at)

    def having(self, member: Member) -> "AccessList":
        """With `member` in place of any of its role and name."""
        known = self.member(member.role, member.name)
        return replace(self, members=[*(one for one in self.members if one is not known), member])

    def noting(
        self, action: Literal["invite", "renew", "revoke", "expire"], member: Member, keep_jobs: bool = False
    ) -> "AccessList":
        """Numbers follow the clock, so that a list from a backup does not repeat one."""
        now, list_id = time.time(), self.list_id or os.urandom(8).hex()
        number = max(self.last_number + 1, int(now * 1000))
        whom = (member.role, member.name, member.admin, keep_jobs)
        change = AccessChanged(list_id, number, now, self.builtin.owner_name, action, *whom)
        return replace(self, list_id=list_id, last_number=number, pending=[*self.pending, change])

    @property
    def _authority(self) -> bytes:
        return self.authority if self.offers_tls else b""
