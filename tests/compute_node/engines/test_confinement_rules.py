"""Whose tasks are confined, and what they see."""

import os
import sys

import bidwire_node
from bidwire_node.engines.confinement import confined_view, is_confined
from bidwire_node.settings import NodeSettings


def settings(tmp_path, **fields):
    return NodeSettings(name="n", state_dir=tmp_path / "state", **fields)


def test_only_the_owner_and_those_trusted_are_not_confined(tmp_path):
    node = settings(tmp_path, trust=("bo",))
    assert is_confined(node, "ada", True)
    assert not is_confined(node, "bo", True) and not is_confined(node, "owner", False)


def test_opening_everything_leaves_the_system_read_only_and_the_secrets_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/var/owner")
    monkeypatch.setenv("BIDWIRE_HOME", "/var/state")
    monkeypatch.setenv("BIDWIRE_REQUESTER_CONFIG", "/var/lab.toml")
    monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", "unix:path=/var/bus,guid=1")
    node = settings(
        tmp_path, allow_paths=("/",), shared_paths=("/var/owner/data",), private_paths=("/var/key",)
    )
    view = confined_view(node)

    def access(*paths):
        return {view.access(os.path.realpath(path)) for path in paths}

    assert access("/var/other", "/var/owner/data/file", "/var/owners") == {"open"}
    assert access("/usr/bin", "/etc/hosts", sys.prefix, sys.base_prefix) == {"read_only"}
    private = (
        "/var/owner/.ssh",
        "/var/state/up",
        "/var/lab.toml",
        "/var/bus",
        "/var/key",
        "/etc/bidwire/token",
    )
    assert access(*private, bidwire_node.__file__, "/run/docker.sock", "/var/tmp/x", "/proc/1") == {"hidden"}


def test_sharing_the_home_itself_does_not_open_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert confined_view(settings(tmp_path, shared_paths=(tmp_path,))).access(tmp_path / ".ssh") == "hidden"


def test_a_bid_hook_in_an_open_folder_cannot_be_changed(tmp_path):
    (hook := tmp_path / "hook.py").touch()
    view = confined_view(settings(tmp_path, shared_paths=(tmp_path,), bid_hook=f"python '{hook}' --fast"))
    assert (view.access(hook), view.access(tmp_path / "other")) == ("read_only", "open")
