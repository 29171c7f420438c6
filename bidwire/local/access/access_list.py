"""Who may enter the cluster of `bidwire up`, and at which address, as it is stored."""

import msgspec

from bidwire.home.stored import Versioned
from bidwire.home.tokens import Token, trusting
from bidwire.local.nats.accounts import BuiltinUsers, Member
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import Credentials

VERSION = 1


class AccessList(Versioned, frozen=True):
    """`url` is for this machine and `public_url` for tokens. `authority` outlasts an `up` without TLS."""

    url: str
    public_url: str
    prefix: str
    builtin: BuiltinUsers = msgspec.field(name="staff")
    members: list[Member] = []
    authority: bytes = b""

    @property
    def has_tls(self) -> bool:
        return self.url.startswith("tls://")

    def address(self, credentials: Credentials) -> Address:
        return Address(self.url, self.prefix, trusting(credentials, self._authority))

    def token(self, member: Member) -> Token:
        user = str(member.credentials.user)
        identity = (member.role, member.name, user, member.password, member.admin)
        return Token(self.public_url, self.prefix, *identity, self._authority)

    @property
    def _authority(self) -> bytes:
        return self.authority if self.has_tls else b""
