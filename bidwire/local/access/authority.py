"""The cluster's own certificate authority, and the one certificate that it signs."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.transport.credentials import TLS_NAME
from bidwire_shared.transport.server_proof import vouchers

# Nothing renews a token on another machine, so an expiry would only be an outage that is years away.
_LIFE = timedelta(days=30 * 365)
_CLOCK_SKEW = timedelta(days=2)
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, False, False, False)


def make_certificate(path: Path, passwords: Sequence[str] = ()) -> bytes:
    """Write the server's key and certificate to `path`, and return the authority's certificate in DER.

    The authority's key is never stored, so it can sign nothing else. `passwords` are those of the tokens
    that were made before there was an authority.
    """
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    authority = (
        _draft("Bidwire", authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key()), critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    der = authority.public_bytes(serialization.Encoding.DER)
    uris = map(x509.UniformResourceIdentifier, vouchers(der, list(passwords)) if passwords else [])
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    server = (
        _draft("Bidwire server", key)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME), *uris]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(issuer_id, critical=False)
        .sign(authority_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_whole(path, secret + server.public_bytes(pem))
    return der


def _draft(subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(
            issuer_name=_name("Bidwire"),
            subject_name=_name(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
        )
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFE)
    )


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])
