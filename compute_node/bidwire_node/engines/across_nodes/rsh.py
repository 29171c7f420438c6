"""Stands in for ssh between an attempt's members: `bidwire-rsh [--stdin] HOST COMMAND...`, or `--serve`.

The server is its member's task, so what it starts has that task's user, limits, GPUs and confinement. The
two sides speak TLS, and each accepts only the certificate that all of the attempt's members have.

A copy of this file runs in the task, perhaps with an image's Python 3.7, so it imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import selectors
import signal
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time
from typing import Any

_FRAME = struct.Struct(">BI")
_REQUEST, _STDOUT, _STDERR, _EXIT, _STDIN = range(5)
_MAX_FRAME_BYTES = 2**20
# The members start at about the same time, but a container may take a while.
_PATIENCE_S = 120.0
_ASKING_S = 10.0
_FAILED = 255


class _Link(io.RawIOBase):
    """TLS over a socket, which one thread may read while another sends. An SSLSocket does not allow that."""

    def __init__(self, plain: socket.socket, is_server: bool) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_cert_chain(_beside("members.pem"))
        context.load_verify_locations(_beside("members.pem"))
        self._plain, self._lock = plain, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.settimeout(_ASKING_S)
        while True:
            try:
                with contextlib.suppress(ssl.SSLWantReadError):
                    self._tls.do_handshake()
                    break
            finally:
                plain.sendall(self._outgoing.read())
            self._take_more()
        plain.settimeout(None)

    def _take_more(self) -> None:
        data = self._plain.recv(65536)
        if not data:
            raise ConnectionError("it has ended, or refuses this task")
        with self._lock:
            self._incoming.write(data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                data = self._tls.read(len(buffer))
                buffer[: len(data)] = data
                return len(data)
            self._take_more()

    def send(self, kind: int, data: bytes) -> None:
        with self._lock:
            self._tls.write(_FRAME.pack(kind, len(data)) + data)
            encrypted = self._outgoing.read()
        self._plain.sendall(encrypted)


def _beside(name: str) -> str:
    return os.path.join(os.path.dirname(__file__), name)


def _receive(reader: io.BufferedIOBase) -> tuple[int, bytes]:
    header = reader.read(_FRAME.size)
    kind, size = _FRAME.unpack(header) if len(header) == _FRAME.size else (0, _MAX_FRAME_BYTES)
    if size >= _MAX_FRAME_BYTES:
        raise ConnectionError("it has ended, or refuses this task")
    return kind, reader.read(size)


def serve(plan: dict[str, Any]) -> None:
    own = plan["members"][plan["rank"]]
    family = socket.AF_INET6 if ":" in plan["members"][0]["host"] else socket.AF_INET
    with socket.socket(family) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((own["host"] if own["host"].startswith("127.") else "", own["port"]))
        listener.listen(128)
        while True:
            threading.Thread(target=_obey, args=(listener.accept()[0],), daemon=True).start()


def _obey(plain: socket.socket) -> None:
    with plain, contextlib.suppress(OSError):
        link = _Link(plain, is_server=True)
        with io.BufferedReader(link) as reader:
            link.send(_EXIT, bytes([_run(link, reader, *json.loads(_receive(reader)[1]))]))


def _feed(reader: io.BufferedIOBase, pipe: int) -> None:
    """Until an empty frame, or until the caller has gone."""
    with contextlib.suppress(OSError, ValueError), open(pipe, "wb") as given:
        for data in iter(lambda: _receive(reader)[1], b""):
            given.write(data)
            given.flush()


def _run(link: _Link, reader: io.BufferedIOBase, command: str, folder: str) -> int:
    pipe, cwd = subprocess.PIPE, folder if os.path.isdir(folder) else None
    given, feeding = os.pipe()
    child = subprocess.Popen(command, shell=True, cwd=cwd, stdin=given, stdout=pipe, stderr=pipe)
    os.close(given)
    threading.Thread(target=_feed, args=(reader, feeding), daemon=True).start()
    with child, selectors.DefaultSelector() as pipes:
        for kind, stream in (_STDOUT, child.stdout), (_STDERR, child.stderr):
            assert stream
            pipes.register(stream, selectors.EVENT_READ, kind)
        while pipes.get_map():
            for key, _ in pipes.select():
                data = os.read(key.fd, 65536)
                if data:
                    # A stopped task may still be saving after its caller has gone.
                    with contextlib.suppress(OSError):
                        link.send(key.data, data)
                else:
                    pipes.unregister(key.fileobj)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _folder() -> str:
    """The caller's folder. Within the task's own it is relative, since that has another name on each node."""
    start, here = os.environ.get("BIDWIRE_START_FOLDER"), os.getcwd()
    relative = os.path.relpath(here, os.path.realpath(start)) if start else ".."
    return here if relative.split("/")[0] == ".." else relative


def _connect(member: dict[str, Any]) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            return socket.create_connection((member["host"], member["port"]), _ASKING_S)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _send_input(link: _Link) -> None:
    with contextlib.suppress(OSError):
        for data in iter(lambda: os.read(0, 65536), b""):
            link.send(_STDIN, data)
        link.send(_STDIN, b"")


def ask(member: dict[str, Any], command: str, with_input: bool) -> int:
    with _connect(member) as plain:
        link = _Link(plain, is_server=False)
        reader = io.BufferedReader(link)
        link.send(_REQUEST, json.dumps([command, _folder()]).encode())
        if with_input:
            threading.Thread(target=_send_input, args=(link,), daemon=True).start()
        else:
            link.send(_STDIN, b"")
        while True:
            kind, data = _receive(reader)
            if kind == _EXIT:
                return data[0]
            output = sys.stdout.buffer if kind == _STDOUT else sys.stderr.buffer
            output.write(data)
            output.flush()


def _fail(message: str) -> int:
    sys.stderr.write(f"bidwire-rsh: {message}\n")
    return _FAILED


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(_beside("members.json")) as file:
        plan = json.load(file)
    if arguments == ["--serve"]:
        try:
            serve(plan)
        except OSError as error:
            return _fail(f"cannot listen for rank 0: {error}")
    with_input = arguments[:1] == ["--stdin"]
    arguments = arguments[with_input:]
    if len(arguments) < 2:
        return _fail("give a rank, a node's name or a host of $BIDWIRE_HOSTFILE, and then a command")
    host, command, members = arguments[0], " ".join(arguments[1:]), plan["members"]
    ranks = [rank for rank, member in enumerate(members) if host in (member["host"], *member["names"])]
    if not ranks:
        return _fail(f"{host!r} is none of this task's nodes: $BIDWIRE_HOSTFILE lists them")
    if ranks[0] == plan["rank"]:
        os.execv("/bin/sh", ["sh", "-c", command])
    member = members[ranks[0]]
    try:
        return ask(member, command, with_input)
    except OSError as error:
        where = f"{member['names'][-1]} at {member['host']}, port {member['port']}"
        return _fail(f"cannot run a command on rank {ranks[0]} ({where}): {error}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
