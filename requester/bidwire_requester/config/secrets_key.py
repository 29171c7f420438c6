"""Encrypts clients' secrets with a key that is not in the store, so that a copy of the store shows none."""

import os
from pathlib import Path

from bidwire_shared.errors import InputError

_HEADER = b"bidwire secrets key 1\n"
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
OVERHEAD_BYTES = _NONCE_BYTES + _TAG_BYTES


class SecretsKey:
    """AES-GCM. A secret opens only under the owner and the name that it was stored for."""

    def __init__(self, key: bytes | None = None) -> None:
        self._key = key or os.urandom(_KEY_BYTES)

    @classmethod
    def read(cls, path: Path) -> "SecretsKey":
        data = path.read_bytes()
        if not data.startswith(_HEADER) or len(data) != len(_HEADER) + _KEY_BYTES:
            raise InputError(
                f"{path} is not a key for secrets that this Bidwire can read: restore it from a backup,"
                " or remove it and have everyone set their secrets again"
            )
        return cls(data[len(_HEADER) :])

    def stored_form(self) -> bytes:
        return _HEADER + self._key

    def encrypt(self, owner: str, name: str, value: str) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # Most clusters never need it.

        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(self._key).encrypt(nonce, value.encode(), f"{owner}/{name}".encode())

    def decrypt(self, owner: str, name: str, data: bytes) -> str | None:
        """None unless this key encrypted it, for this owner and name."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce, rest = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
        try:
            return AESGCM(self._key).decrypt(nonce, rest, f"{owner}/{name}".encode()).decode()
        except (InvalidTag, ValueError):  # The second is for data that is too short.
            return None
