"""The stand-in for ssh, between two members on loopback, with a relay that notes what passes."""

import contextlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading

import pytest

from bidwire_node.engines.across_nodes import rsh
from bidwire_node.engines.across_nodes.certificate import key_and_certificate
from tests.cluster import PATIENCE_S


def member(folder, rank, port, secret):
    folder.mkdir()
    members = [{"names": [str(each)], "host": "127.0.0.1", "port": port} for each in range(2)]
    (folder / "members.json").write_text(json.dumps({"rank": rank, "members": members}))
    (folder / "members.pem").write_text(key_and_certificate(secret))
    return [sys.executable, "-I", "-S", shutil.copy(rsh.__file__, folder)]


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    with subprocess.Popen([*member(tmp_path / "server", 1, address[1], "ours"), "--serve"]) as process:
        yield {"host": address[0], "port": address[1]}
        process.kill()


def ask(folder, port, secret, command, given=b""):
    argv = [*member(folder / "caller", 0, port, secret), "--stdin", "1", command]
    return subprocess.run(argv, input=given, cwd=folder, capture_output=True, timeout=PATIENCE_S, check=False)


def test_no_command_input_or_output_can_be_read_on_the_way(server, tmp_path):
    seen = []

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                seen.append(data)
                target.sendall(data)

    def relay():
        with listener.accept()[0] as caller, rsh._connect(server) as served:
            threading.Thread(target=copy, args=(served, caller), daemon=True).start()
            copy(caller, served)

    given = b"HF_TOKEN=hf_hidden" + os.urandom(4_000_000)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        ran = ask(tmp_path, listener.getsockname()[1], "ours", "cat; echo hf_hidden >&2; exit 7", given)
    assert (ran.returncode, ran.stderr, ran.stdout == given) == (7, b"hf_hidden\n", True)
    passed = b"".join(seen)
    assert (len(passed) > len(given), b"hf_hidden" in passed) == (True, False)


def test_a_member_of_another_attempt_is_neither_asked_nor_obeyed(server, tmp_path):
    ran = ask(tmp_path, server["port"], "theirs", "touch ran")
    assert (ran.returncode, b"certificate verify failed" in ran.stderr) == (255, True)
    # Nor is it obeyed if it does not mind whom it asks.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(tmp_path / "caller" / "members.pem")
    with context.wrap_socket(rsh._connect(server)) as link, pytest.raises(ssl.SSLError, match="ALERT"):
        link.recv(1)
    assert not (tmp_path / "ran").exists()
