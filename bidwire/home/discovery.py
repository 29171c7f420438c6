"""How a command finds its cluster: from its flags, its variables, or what `up` and `join` recorded."""

import os
from pathlib import Path

import msgspec

from bidwire.home import tokens
from bidwire.home.folder import home, private_folder, up_folder
from bidwire.home.stored import Versioned, read_stored
from bidwire.home.tokens import Token, is_token, parse_token
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import (
    VARIABLE,
    Credentials,
    credentials_from,
    looks_like_contents,
    parse_credentials,
    read_secret,
)

_RECORD_VERSION = 1
ACCESS_VERSION = 2
IF_ACCESS_DAMAGED = "restore it, or remove it, run `bidwire up` and invite everyone again"


class OnlyANodeError(ClusterError):
    """A client's command was given on a machine that has only a node's credentials."""


class _Record(Versioned, frozen=True):
    address: Address


class _Member(msgspec.Struct, frozen=True):
    password: str


class _Up(Versioned, frozen=True):
    """As much of `up`'s access list as a client needs."""

    url: str
    staff: dict[str, str]
    members: list[_Member] = []
    authority: bytes = b""
    loopback_tls: bool = False


def find_cluster(
    url: str | None = None, credentials: str | None = None, prefix: str | None = None
) -> Address | None:
    """A client's way in: each setting from its argument, else its variable, else what is recorded."""
    address = settle(url, given_credentials(credentials), prefix)
    if address is None and (nodes := joined_nodes()):
        address = nodes[0].address()
    if address and address.credentials.role == "node":
        raise OnlyANodeError(
            f"the cluster at {address} knows this machine only as the node {address.name!r}, and a node may"
            " not see or submit jobs: `bidwire join` with a token from `bidwire invite client NAME`",
            "forbidden",
        )
    return address


def require_cluster(
    url: str | None = None, credentials: str | None = None, prefix: str | None = None
) -> Address:
    if address := find_cluster(url, credentials, prefix):
        return address
    raise no_cluster()


def no_cluster() -> ClusterError:
    return ClusterError(
        "no cluster is known: start one with `bidwire up --detach`, `bidwire join` one with a token,"
        " or name one with --url or BIDWIRE_URL",
        "no_cluster",
    )


def given_credentials(path: str | None) -> Address | None:
    """What a flag or the variables say. Only a token brings a URL; otherwise that is empty."""
    if path := path or os.environ.get("BIDWIRE_CREDENTIALS"):
        if is_token(path) and not os.path.exists(path):
            raise InputError(f"credentials are a file, not a token: put the token in {tokens.VARIABLE}")
        if looks_like_contents(path) and not os.path.exists(path):
            raise InputError("credentials are named by a file's path, not by its contents: save them in one")
        path = os.path.abspath(os.path.expanduser(path))
        text = read_secret(path)
        if is_token(text):
            return parse_token(text, path).address(path)
        return Address("", credentials=parse_credentials(text, path), source=path)
    if text := os.environ.get(tokens.VARIABLE, ""):
        return parse_token(text, tokens.VARIABLE).address(tokens.VARIABLE)
    if (found := credentials_from(os.environ)) != Credentials():
        return Address("", credentials=found, source=f"{VARIABLE}*")
    return None


def named_url(url: str | None) -> str:
    url = (url or os.environ.get("BIDWIRE_URL") or "").strip()
    # No label of a host's name is this long.
    if is_token(url) and len(url) > 63:
        raise InputError(f"the URL is a token: give it to `bidwire join`, or put it in {tokens.VARIABLE}")
    return url


def settle(url: str | None, given: Address | None, prefix: str | None) -> Address | None:
    """Recorded credentials go only to the address that they were recorded with."""
    url = named_url(url) or (given.url if given else "")
    if url and given:
        known = given
    elif (recorded := recorded_cluster() or joined_cluster()) and (not url or recorded.is_at(url)):
        known = (
            msgspec.structs.replace(given, url=recorded.url, prefix=recorded.prefix) if given else recorded
        )
    elif url:
        known = Address(url)
    else:
        return None
    prefix = Subjects(prefix or os.environ.get("BIDWIRE_PREFIX") or known.prefix).prefix
    address = msgspec.structs.replace(known, url=url or known.url, prefix=prefix)
    address.check()
    return address if address.credentials.wants_tls or address.server_folder else _verified_if_ours(address)


def _verified_if_ours(address: Address) -> Address:
    """The address of this home's `up` names that cluster, also while it is down and anyone can take its port.

    Only credentials that are not that cluster's say that the user now has another server there.
    """
    up = read_stored(up_folder() / "access" / "roster.json", _Up, ACCESS_VERSION, IF_ACCESS_DAMAGED)
    if up is None or not Address(up.url).is_at(str(address)):
        return address
    given = address.credentials_for(address.servers[0])
    passwords = [*up.staff.values(), *(member.password for member in up.members)]
    if given.has_proof and given.password not in passwords and not record_path().exists():
        return address
    return tokens.verifying(address, up.authority if up.loopback_tls or up.url.startswith("tls:") else b"")


def recorded_cluster() -> Address | None:
    """The cluster that `up` started, as its owner enters it."""
    record = read_stored(record_path(), _Record, _RECORD_VERSION, "remove it and run `bidwire up` again")
    if record and record.address.credentials.has_proof and not record.address.credentials.wants_tls:
        return tokens.verifying(record.address, b"")  # Release 0.1 started it, without TLS.
    return record.address if record else None


def record_cluster(address: Address) -> None:
    write_whole(record_path(), msgspec.json.encode(_Record(_RECORD_VERSION, address)))


def forget_cluster() -> None:
    record_path().unlink(missing_ok=True)


def record_path() -> Path:
    return home() / "cluster.json"


def joined_cluster() -> Address | None:
    path = _joined_folder() / "client.token"
    return _kept_token(path).address(str(path)) if path.exists() else None


def joined_nodes() -> list[Token]:
    return [_kept_token(path) for path in sorted(_joined_folder().glob("node-*.token"))]


def token_path(token: Token) -> Path:
    """A home is one client, and any number of nodes."""
    stem = "client" if token.role == "client" else f"node-{subject_id(token.name)}"
    return _joined_folder() / f"{stem}.token"


def keep_token(token: Token) -> None:
    private_folder(_joined_folder())
    write_whole(token_path(token), f"{token.encode()}\n".encode())


def _joined_folder() -> Path:
    return home() / "joined"


def _kept_token(path: Path) -> Token:
    return parse_token(read_secret(str(path), "the token file"), str(path))
