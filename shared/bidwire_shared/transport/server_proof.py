"""How a server proves itself but by a known authority: as this user's own process, or by a voucher."""

import asyncio
import contextlib
import hmac
import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

_SCHEME = "bidwire:"
_AUTHORITY = re.compile(rb"bidwire:authority/([0-9a-f]+)/")


def serves_from(folder: Path, command: list[str]) -> bool:
    return command[-2:] == ["--ports_file_dir", str(folder)]


def listener(folder: Path) -> tuple[int, Path] | None:
    """The pid and the ports file of the nats-server that was started from `folder`, once it listens."""
    import psutil

    for path in folder.glob("*.ports"):
        # A killed server leaves its file, and the pid in its name may be another process's by now.
        with contextlib.suppress(psutil.Error, ValueError):
            if serves_from(folder, psutil.Process(pid := int(path.stem.rpartition("_")[2])).cmdline()):
                return pid, path
    return None


def holder_of(url: str, folder: Path) -> int | None:
    """The pid of the server started from this private `folder`, if it is what listens at `url`."""
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    if found := listener(folder):
        with contextlib.suppress(OSError):
            if f'://{host}:{parts.port}"' in found[1].read_text():
                return found[0]
    return None


def still_listens(pid: int, url: str) -> bool:
    """A server that is stopping has given up its port a moment before its ports file."""
    import psutil

    try:
        server = psutil.Process(pid)
        if server.ppid() == os.getpid():
            # A temporary cluster's is only ever killed, and listing the sockets would slow each start.
            return bool(server.cmdline())
        sockets = server.net_connections("tcp4")
    except psutil.Error:
        return False
    return any(one.status == psutil.CONN_LISTEN and one.laddr.port == urlsplit(url).port for one in sockets)


def vouchers(authority: bytes, passwords: list[str]) -> list[str]:
    """URIs for the server's certificate, from which the holder of each password can learn its authority.

    They give nothing away, since the passwords are long and random.
    """
    return [f"{_SCHEME}authority/{authority.hex()}/", *(_voucher(authority, one) for one in passwords)]


async def vouched_authority(url: str, password: str) -> str | None:
    """The authority, as PEM, that the server's certificate names under `password`. Nothing is sent."""
    parts = urlsplit(url)
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
    try:
        if b'"tls_' not in await reader.readline():
            return None
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        await writer.start_tls(unchecked)
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True) or b""
    finally:
        writer.transport.abort()
    named = _AUTHORITY.search(certificate)
    if named and _voucher(authority := bytes.fromhex(named[1].decode()), password).encode() in certificate:
        return ssl.DER_cert_to_PEM_cert(authority)
    return None


def _voucher(authority: bytes, password: str) -> str:
    return f"{_SCHEME}voucher/{hmac.new(password.encode(), authority, 'sha256').hexdigest()}"
