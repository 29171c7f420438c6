"""Encrypts the caller's environment, so that a stored job does not give away the secrets in it.

The standard library has no cipher, so SHAKE-256 of the key and a fresh nonce is the key stream.
"""

import hashlib
import hmac
import os

from .refusal import Refusal

_NONCE_BYTES = _TAG_BYTES = 32


def seal(key: str, plain: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    body = nonce + _with_stream(key, nonce, plain)
    return _tag(key, body) + body


def unseal(key: str, sealed: bytes) -> bytes:
    tag, body = sealed[:_TAG_BYTES], sealed[_TAG_BYTES:]
    if not hmac.compare_digest(tag, _tag(key, body)):
        raise Refusal("the key to the script's environment has changed: submit the script again")
    return _with_stream(key, body[:_NONCE_BYTES], body[_NONCE_BYTES:])


def _tag(key: str, body: bytes) -> bytes:
    return hmac.digest(key.encode(), body, "sha256")


def _with_stream(key: str, nonce: bytes, data: bytes) -> bytes:
    stream = hashlib.shake_256(key.encode() + nonce).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")
