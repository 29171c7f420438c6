import os
import sys
from pathlib import Path

import pytest

from bidwire.local.nats.programs import find_server, lasting_server
from bidwire_shared.errors import ClusterError
from bidwire_shared.transport.server_version import parse_version, why_unfit
from tests.last_release import old_server
from tests.nats_server import NatsServer


def server(folder, version):
    """A program that can only tell its version."""
    path = folder / version / "nats-server"
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\necho nats-server: v{version}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("versions", "here", "on_network"),
    [
        ("2.7.4 2.9.10 2.9.25", False, False),
        ("2.11.0 2.11.14 2.12.0-RC.1 2.12.5", True, False),
        ("2.10.0 2.10.27 2.11.15 2.12.6 2.15.1 3.0.0", True, True),
    ],
)
def test_which_versions_are_fit(versions, here, on_network):
    for version in map(parse_version, versions.split()):
        assert (not why_unfit(version, False), not why_unfit(version, True)) == (here, on_network)


def test_without_a_server_the_error_gives_the_install_commands(monkeypatch):
    monkeypatch.delenv("BIDWIRE_NATS_SERVER", raising=False)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(ClusterError, match=r"make setup.*brew.*conda"):
        find_server()


def test_a_named_server_that_is_missing_is_not_replaced_by_another(monkeypatch, tmp_path):
    monkeypatch.setenv("BIDWIRE_NATS_SERVER", str(tmp_path / "absent"))
    with pytest.raises(ClusterError, match="BIDWIRE_NATS_SERVER"):
        find_server()


def test_a_fit_server_is_preferred_to_those_before_it_on_the_path(monkeypatch, tmp_path):
    programs = [server(tmp_path, version) for version in ("broken", "2.9.10", "2.12.5", "2.10.27", "2.15.1")]
    monkeypatch.delenv("BIDWIRE_NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", os.pathsep.join(str(one.parent) for one in programs))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert Path(lasting_server(on_network=True)) == programs[3]


@pytest.mark.parametrize(
    ("version", "flags", "said"),
    [("2.9.10", (), "cannot sync"), ("2.12.5", ("--listen", "0.0.0.0"), "CVE-2026-33249")],
)
def test_up_refuses_an_unfit_server_and_names_the_fix(cluster, version, flags, said):
    env = {"BIDWIRE_NATS_SERVER": str(server(cluster.folder, version))}
    (line,) = cluster.cli("up", "--detach", *flags, env=env, code=125).stderr.splitlines()
    assert said in line and "make setup" in line
    assert not cluster.home.exists()


def test_up_has_its_server_sync_each_write(cluster):
    cluster.cli("up", "--detach", "--no-node", "--port", "0")
    assert "sync_interval: always" in (cluster.home / "up" / "nats" / "server.conf").read_text()


def test_a_server_that_cannot_sync_serves_a_temporary_cluster_but_no_requester(cluster, monkeypatch):
    env = {"BIDWIRE_NATS_SERVER": old_server()}
    assert cluster.cli("run", "--", "echo", "hello", env=env).stdout == "hello\n"
    monkeypatch.setenv("BIDWIRE_NATS_SERVER", old_server())
    cluster.nats = NatsServer(cluster.folder / "own", durable=False)
    cluster.nats.start()
    said = cluster.cli("requester", "--url", cluster.nats.url, code=125).stderr
    assert "2.9.10, which cannot sync" in said and "Upgrade it" in said
