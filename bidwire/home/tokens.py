"""The token of `bidwire invite`: a cluster's address, its authority and one credential, as one word."""

import binascii
import os
import re
import ssl
import sys
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Literal

import msgspec

from bidwire.home.folder import up_folder
from bidwire_shared.errors import InputError
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import MAX_FILE_BYTES, Credentials, as_text, read_secret
from bidwire_shared.wire import MALFORMED, Id, Name, Wire, encode

VERSION = 1
VARIABLE = "BIDWIRE_TOKEN"

_TOKEN = re.compile(r"bidwire(\d{1,6})-([\w-]*)", re.ASCII)


class Token(Wire):
    """`authority` is a certificate in DER, and empty in release 0.1's tokens for loopback."""

    url: str
    prefix: Id
    role: Literal["node", "client"]
    name: Name
    user: str
    password: str
    admin: bool = False
    authority: bytes = b""
    expires_at: float | None = None

    def __repr__(self) -> str:
        return f"Token({self.url!r}, {self.role!r}, {self.name!r})"

    def encode(self) -> str:
        body = encode(self)
        return f"bidwire{VERSION}-{urlsafe_b64encode(body + _checksum(body)).decode().rstrip('=')}"

    def at(self, url: str) -> "Token":
        return msgspec.structs.replace(self, url=url)

    def address(self, source: str | None = None) -> Address:
        credentials = Credentials(self.name, self.role, self.admin, self.user, self.password)
        return verifying(
            Address(self.url, self.prefix, credentials, source, None, self.expires_at), self.authority
        )


def verifying(address: Address, authority: bytes) -> Address:
    """An address of `up`'s cluster, at which the server must prove itself, with or without an authority."""
    if not authority:
        return msgspec.structs.replace(address, server_folder=str(up_folder() / "nats"))
    credentials = address.credentials.trusting(ssl.DER_cert_to_PEM_cert(authority))
    return msgspec.structs.replace(address, credentials=credentials)


def is_token(text: str) -> bool:
    """Whether it is meant as one, whole or not."""
    return _TOKEN.fullmatch(_unwrapped(text)) is not None


def parse_token(text: str, source: str) -> Token:
    """No error quotes the text."""
    match = _TOKEN.fullmatch(_unwrapped(text))
    if match is None:
        raise InputError(f"{source} is not a token: `bidwire invite` prints one word that starts bidwire1-")
    if int(match[1]) > VERSION:
        raise InputError(f"{source} was made by a newer Bidwire: upgrade this one")
    try:
        data = urlsafe_b64decode(match[2] + "==")
        if data[-4:] == _checksum(data[:-4]):
            return msgspec.msgpack.decode(data[:-4], type=Token)
    except (binascii.Error, *MALFORMED):
        pass
    raise InputError(f"{source} is cut short or mistyped: copy all that `bidwire invite` printed")


def given_token(argument: str) -> Token:
    """The token itself, the path of a file that holds it, or `-` for standard input."""
    if argument == "-":
        return parse_token(as_text(sys.stdin.buffer.read(MAX_FILE_BYTES)), "standard input")
    if os.path.exists(path := os.path.expanduser(argument)):
        return parse_token(read_secret(path, "the token file"), path)
    if is_token(argument):
        return parse_token(argument, "the token")
    # It may be a token that lost its start, so it is not shown.
    raise InputError("that is neither a file nor a token: `bidwire invite` prints one that starts bidwire1-")


def _unwrapped(text: str) -> str:
    """Mail and chat break a long word into lines, and an environment file may keep its quotes."""
    return "".join(text.split()).strip("'\"`")


def _checksum(body: bytes) -> bytes:
    return binascii.crc32(body).to_bytes(4)
