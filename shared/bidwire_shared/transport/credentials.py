"""What proves a node, a client or a requester to NATS, and how that is read from a file or variables."""

import hashlib
import os
import re
import ssl
from collections import UserString
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.wire import MALFORMED

Role = Literal["node", "client", "requester"]

VERSION = 1
MAX_FILE_BYTES = 2**16
VARIABLE = "BIDWIRE_NATS_"
# The cluster's authority signs only the cluster's server, so the certificate need not name an address.
# That keeps a token good behind a port forward, or under another host name.
TLS_NAME = "bidwire"

_PEM = "-----BEGIN "
_FILES = ("creds", "ca", "cert", "key")
_SEED = re.compile(r"SU[A-Z2-7]{56}")
_CREDS = re.compile(r"BEGIN NATS USER JWT-+\s+(\S+)\s.*BEGIN USER NKEY SEED-+\s+(\S+)\s", re.DOTALL)


class Credentials(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Also the format of a credentials file, as JSON.

    `name` and `admin` choose a client's subjects. They grant nothing: the server decides who may use those.
    `creds`, `cert` and `key` are files, read anew for each connection. `ca` is a file or PEM text.
    `tls_name` is the name that the server's certificate must have, where that is not the URL's host.
    `store` is how a requester enters the account that has JetStream, where that is another one.
    """

    name: str | None = None
    role: Role | None = None
    admin: bool = True
    user: str | None = None
    password: str | None = None
    token: str | None = None
    nkey: str | None = None
    creds: str | None = None
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    tls_name: str | None = None
    tls_first: bool = False
    store: "Credentials | None" = None
    version: int = VERSION

    def __repr__(self) -> str:
        return f"Credentials(name={self.name!r}, role={self.role!r}, admin={self.admin})"

    @property
    def wants_tls(self) -> bool:
        return bool(self.ca or self.cert or self.tls_name or self.tls_first)

    @property
    def has_proof(self) -> bool:
        return any(getattr(self, key) for key in _PROOFS)

    def for_store(self) -> "Credentials":
        """Both accounts are on one server, so the TLS settings hold for both unless `store` has its own."""
        if self.store is None:
            return self
        inherited = {key: getattr(self.store, key) or getattr(self, key) for key in _TLS}
        return msgspec.structs.replace(self.store, **inherited)

    def trusting(self, authority: str) -> "Credentials":
        """With the authority of `up`'s cluster, in PEM."""
        return msgspec.structs.replace(self, ca=authority, tls_name=TLS_NAME)

    def as_variables(self) -> dict[str, str]:
        """The proof and the TLS settings, as `credentials_from` reads them. Files are named, not copied."""
        values = {key: getattr(self, key) for key in ("user", *_PROOFS, *_TLS)}
        return {VARIABLE + key.upper(): "true" if v is True else v for key, v in values.items() if v}


_PROOFS = ("password", "token", "nkey", "creds")
_TLS = ("ca", "cert", "key", "tls_name", "tls_first")


class _Versioned(msgspec.Struct):
    version: int = VERSION


def tombstone_of(password: str) -> str:
    """The name and password of a user with no rights, which tells a node that `password` was revoked."""
    return f"revoked.{hashlib.sha256(password.encode()).hexdigest()}"


def read_secret(path: str, what: str = "the credentials file") -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"{what} {path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{what} {path} is over {MAX_FILE_BYTES // 1024} KiB: is it the right file?")
    return as_text(data)


def as_text(data: bytes) -> str:
    # PowerShell's > writes UTF-16.
    return data.decode("utf-16" if data[:2] == b"\xff\xfe" else "utf-8-sig", errors="replace")


def looks_like_contents(text: str) -> bool:
    """Errors name a file by its path, so a secret that was pasted in its place must not pass for one."""
    return text.lstrip().startswith("{") or _PEM in text or _SEED.search(text) is not None


def parse_credentials(text: str, path: str) -> Credentials:
    """Bidwire's own JSON, a NATS .creds file or an nkey seed. No error quotes the text."""
    if text.lstrip().startswith("{"):
        try:
            if msgspec.json.decode(text, type=_Versioned).version > VERSION:
                raise InputError(f"{path} was written for a newer Bidwire: upgrade this one")
            found = msgspec.json.decode(text, type=Credentials)
        except MALFORMED as error:
            raise InputError(f"the credentials file {path} is not valid: {error}") from None
    elif "BEGIN NATS USER JWT" in text:
        found = Credentials(creds=path)
    elif seed := _SEED.search(text):
        found = Credentials(nkey=seed[0])
    else:
        raise InputError(
            f"{path} holds no credentials: expected Bidwire's JSON, a token of `bidwire invite`,"
            " a NATS .creds file or an nkey seed"
        )
    return _checked(found, os.path.dirname(path), path)


def credentials_from(environment: Mapping[str, str]) -> Credentials:
    """Each key of a file is a variable too: BIDWIRE_NATS_PASSWORD, BIDWIRE_NATS_STORE_USER."""

    def fields(prefix: str) -> dict[str, Any]:
        keys = set(Credentials.__struct_fields__) - {"store", "role", "version"}
        return {key: value for key in keys if (value := environment.get(prefix + key.upper()))}

    given = fields(VARIABLE) | {"store": fields(f"{VARIABLE}STORE_") or None}
    try:
        return _checked(msgspec.convert(given, Credentials, strict=False), "", f"the {VARIABLE}* variables")
    except msgspec.ValidationError as error:
        raise InputError(f"a {VARIABLE}* variable is not valid: {error}") from None


def connect_options(credentials: Credentials) -> dict[str, Any]:
    """The arguments for nats-py's `connect`. Given `tls`, it sends nothing before TLS is up."""
    if credentials.nkey:
        _check_seed(credentials.nkey, "the nkey")
    return {
        "user": credentials.user,
        "password": credentials.password,
        "token": credentials.token,
        "nkeys_seed_str": credentials.nkey,
        "user_credentials": _read_creds(credentials.creds) if credentials.creds else None,
        "tls": _tls_context(credentials) if credentials.wants_tls else None,
        "tls_hostname": credentials.tls_name,
        "tls_handshake_first": credentials.tls_first,
    }


def _checked(found: Credentials, folder: str, source: str) -> Credentials:
    """With its files' paths made absolute."""
    ways = [key for key in _PROOFS if getattr(found, key)]
    if len(ways) > 1:
        raise InputError(f"{source}: {ways[0]} and {ways[1]} are both given: keep one")
    if bool(found.user) != bool(found.password):
        raise InputError(f"{source}: give both user and password, or neither")
    if found.key and not found.cert:
        raise InputError(f"{source}: key needs cert, the certificate that it belongs to")
    files = {
        key: os.path.abspath(os.path.join(folder, os.path.expanduser(value)))
        for key in _FILES
        if (value := getattr(found, key)) and _PEM not in value
    }
    if pasted := [key for key in _FILES if key != "ca" and looks_like_contents(getattr(found, key) or "")]:
        raise InputError(f"{source}: {pasted[0]} must name a file, and not hold its contents")
    store = found.store and _checked(found.store, folder, source)
    return msgspec.structs.replace(found, store=store, **files)


def _read_creds(path: str) -> UserString:
    # nats-py reads on for ever past the end of a file that lacks a part, and keeps a line's \r.
    match = _CREDS.search(read_secret(path))
    if match is None:
        raise InputError(f"{path} is not a whole NATS .creds file: it needs a user's JWT and nkey seed")
    _check_seed(match[2], f"the seed in {path}")
    return UserString(f"BEGIN NATS USER JWT\n{match[1]}\nBEGIN USER NKEY SEED\n{match[2]}\n-\n")


def _check_seed(seed: str, what: str) -> None:
    if not _SEED.fullmatch(seed):
        raise InputError(f"{what} is not a user's nkey seed, which is 58 characters and starts with SU")


def _tls_context(credentials: Credentials) -> ssl.SSLContext:
    ca = credentials.ca
    inline = ca is not None and _PEM in ca
    try:
        context = ssl.create_default_context(cafile=None if inline else ca, cadata=ca if inline else None)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"cannot use {'the given text' if inline else ca} as an authority: {error}"
        ) from None
    if credentials.cert:
        try:
            # With no password, OpenSSL would stop to ask the terminal for that of an encrypted key.
            context.load_cert_chain(credentials.cert, credentials.key, password=b"")
        except (OSError, ValueError) as error:
            files = " and ".join(filter(None, (credentials.cert, credentials.key)))
            raise InputError(
                f"cannot use {files} as a certificate and its unencrypted key: {error}"
            ) from None
    return context
