"""Which of a machine's nodes `install-service` takes, and what it calls their units."""

import json

import pytest
from click.testing import CliRunner

from bidwire.cli.commands.install_service import install_service
from bidwire.up.last_flags import VERSION, LastFlags, node_path, write_flags
from bidwire.up.running_node import RunningNode
from bidwire.up.service import systemd, unit_file


@pytest.fixture(autouse=True)
def three_nodes_have_run(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDWIRE_HOME", str(tmp_path))
    for module in (systemd, unit_file):
        monkeypatch.setattr(module, "unit_folder", lambda manager: tmp_path / "units")
    for name in ("a", "b", "revoked"):
        write_flags(node_path(name), LastFlags(VERSION, {"--name": [name]}))


def printed(*flags):
    return CliRunner().invoke(install_service, ["--print", "--json", *flags])


def test_each_running_node_gets_a_unit_of_its_own_and_an_earlier_one_none():
    for name in "ab":
        RunningNode(keeps_token=True).serves(name)
    result = printed()
    units = {one["name"]: one["unit"] for one in json.loads(result.stdout)}
    assert list(units) == ["a", "b"] and units["a"] == "bidwire-node.service" != units["b"]
    assert "left out the node 'revoked'" in result.stderr


def test_of_several_stopped_nodes_one_must_be_named():
    assert "choose one with --name" in printed().exception.message
    assert [one["name"] for one in json.loads(printed("--name=b").stdout)] == ["b"]


def test_a_service_keeps_what_builds_and_tasks_go_by_and_shows_no_login():
    kept = dict.fromkeys(("UV_INDEX", "UV_INDEX_LAB_PASSWORD", "PIP_INDEX_URL", "HF_HOME", "NCCL_DEBUG"), "x")
    passing = dict.fromkeys(("HOME", "TMPDIR", "SSH_AUTH_SOCK", "HF_TOKEN", "BIDWIRE_NODE_CPU"), "x")
    assert unit_file.private_variables(unit_file.kept_variables(kept | passing)) == kept
