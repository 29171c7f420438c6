"""Where a cluster is, and who one is to it."""

import ipaddress
import re
from urllib.parse import unquote, urlsplit

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.protocol.subjects import DEFAULT_PREFIX
from bidwire_shared.transport.credentials import Credentials
from bidwire_shared.wire import Wire


class Address(Wire):
    """`url` may list several servers of one NATS cluster, joined by commas. `source` is for messages.

    The server that this user started from `server_folder` needs no TLS to prove itself. Any other does.
    `expires_at` is when a token ends, and only explains a refusal.
    """

    url: str
    prefix: str = DEFAULT_PREFIX
    credentials: Credentials = Credentials()
    source: str | None = None
    server_folder: str | None = None
    expires_at: float | None = None

    @property
    def servers(self) -> list[str]:
        urls = [url.strip() for url in self.url.split(",")]
        return [url if "://" in url else f"nats://{url}" for url in urls]

    @property
    def admin(self) -> bool:
        return self.credentials.admin

    @property
    def name(self) -> str | None:
        """The name that the credentials give a client, if any."""
        credentials = self.credentials_for(self.servers[0])
        return credentials.name or credentials.user

    @property
    def is_loopback(self) -> bool:
        return all(is_loopback(urlsplit(url).hostname or "") for url in self.servers)

    def credentials_for(self, server: str) -> Credentials:
        """With what its URL holds, which nats-py would not decode. A lone word before the @ is a token."""
        parts, own = urlsplit(server), self.credentials
        if not parts.username or own.has_proof:
            return own
        if parts.password is None:
            return msgspec.structs.replace(own, token=unquote(parts.username))
        return msgspec.structs.replace(own, user=unquote(parts.username), password=unquote(parts.password))

    def is_at(self, url: str) -> bool:
        """Whether `url` names the same servers. The credentials, and not its scheme, decide on TLS then."""
        return list(map(_place, Address(url).servers)) == list(map(_place, self.servers))

    def for_store(self) -> "Address":
        """How a requester reaches the account that has JetStream."""
        return msgspec.structs.replace(self, credentials=self.credentials.for_store())

    def node_environment(self) -> dict[str, str]:
        """The variables with which a node enters as this requester does, but never the store's account."""
        return {"BIDWIRE_URL": self.url, "BIDWIRE_PREFIX": self.prefix, **self.credentials.as_variables()}

    def __str__(self) -> str:
        """The address without any password in it."""
        # A password with a comma in it makes the part before the comma look like a server.
        last_secret = max((n for n, url in enumerate(self.servers) if "@" in url), default=0)
        shown = [url for n, url in enumerate(self.servers) if n >= last_secret or _is_server(url)]
        return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL) for url in shown)

    def __repr__(self) -> str:
        return f"Address({str(self)!r}, {self.prefix!r}, {self.credentials!r})"

    def check(self) -> None:
        if not all(map(_is_server, self.servers)):
            raise InputError(f"{str(self)!r} is not a NATS address: write it as nats://HOST:PORT")
        if len({url.startswith("tls://") for url in self.servers}) > 1:
            raise InputError(f"{str(self)!r} mixes tls:// with plain servers: write tls:// before each")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _place(url: str) -> str:
    return re.sub(r"^localhost\b(?![.-])", "127.0.0.1", url.partition("://")[2].rstrip("/"))


def _is_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        stray = "@" in url.partition(parts.netloc)[2] if parts.netloc else True
        return parts.scheme in ("nats", "tls") and bool(parts.hostname) and parts.port != 0 and not stray
    except ValueError:
        return False
