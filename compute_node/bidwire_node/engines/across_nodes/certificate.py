"""Makes the key and the certificate by which an attempt's members know each other over TLS."""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "bidwire-rsh")])


def key_and_certificate(secret: str) -> str:
    """As PEM. Ed25519 signs without chance, so every member makes the same of the attempt's `secret`."""
    key = Ed25519PrivateKey.from_private_bytes(HKDF(SHA256(), 32, None, b"rsh").derive(secret.encode()))
    # The key ends with the attempt, so the dates are such that no node's clock can be outside them.
    since, until = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = x509.CertificateBuilder(_NAME, _NAME, key.public_key(), 1, since, until).sign(key, None)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (private + certificate.public_bytes(Encoding.PEM)).decode()
