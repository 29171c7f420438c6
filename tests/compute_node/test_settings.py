import os
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from bidwire.cli.flags.node import node_arguments, node_flags
from bidwire_node.settings import node_settings
from bidwire_shared.errors import InputError
from bidwire_shared.model.node_info import is_trusted
from bidwire_shared.model.resources import Device
from bidwire_shared.protocol.subjects import subject_id

ROOT = Path("/state")
GIB = 2**30


def flags_from(arguments=(), env=None):
    command = click.command()(node_flags(lambda **flags: flags))
    return (
        CliRunner()
        .invoke(command, arguments, env=env, standalone_mode=False, catch_exceptions=False)
        .return_value
    )


def test_no_flags_give_a_node_named_for_its_host():
    settings = node_settings(ROOT, **flags_from())
    assert settings == node_settings(ROOT)
    assert (settings.name, settings.pool, settings.gpus) == (os.uname().nodename, "default", None)
    assert settings.max_log_bytes > 2**60


def test_each_name_has_its_own_folder_directly_below_the_root():
    folders = [
        node_settings(ROOT, name=name).state_dir for name in ("a", "A", "../a", "a.b", "a_b", "é" * 253)
    ]
    assert {folder.parent for folder in folders} == {ROOT}
    assert len({folder.name.lower() for folder in folders}) == len(folders)


@pytest.mark.skipif(os.uname().sysname == "Darwin", reason="a Mac is not told by its host name")
def test_hosts_that_share_a_home_have_their_own_folders(monkeypatch):
    here = node_settings(ROOT, name="a").state_dir
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "elsewhere", "", "", "")))
    assert node_settings(ROOT, name="a").state_dir != here


@pytest.mark.parametrize(
    ("typed", "devices"),
    [
        (["2xT4:16GiB", "1XA100 : 80gib"], [Device("T4", 16 * GIB)] * 2 + [Device("A100", 80 * GIB)]),
        (["1 x RTX 4090:24GiB 2xT4"], [Device("RTX 4090", 24 * GIB)] + [Device("T4")] * 2),
        (["T4,1x4090"], [Device("T4"), Device("4090")]),
        (["None"], []),
    ],
)
def test_gpus_are_declared_in_groups(typed, devices):
    assert list(node_settings(ROOT, gpus=typed).gpus) == devices


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"name": " "}, "--name: it is empty"),
        ({"name": "a" * 254}, "--name: .* 253"),
        ({"pool": "a\udcff"}, "--pool: .* cannot be printed"),
        ({"address": "10.0.0.7:4222"}, "--address: .* with no port"),
        ({"address": "10.0.0.256"}, "--address: .* no host's name"),
        ({"address": "a b"}, "--address: .* no host's name"),
        ({"address": "0.0.0.0"}, "--address: others cannot connect"),
        ({"memory": "8"}, "--memory: .* no unit"),
        ({"max_job_gpu": "1.5"}, "--max-job-gpu: "),
        ({"labels": ["zone"]}, "--label: .* KEY=VALUE"),
        ({"labels": ["a b=c"]}, "--label: .* KEY=VALUE"),
        ({"labels": ["pool=x"]}, "use --pool"),
        ({"labels": ["a=1", "a=2"]}, "keep one"),
        ({"labels": [f"k{n}=v" for n in range(125)]}, "at most 124"),
        ({"gpus": ["4"]}, "--gpus: .* 4xT4:16GiB"),
        ({"gpus": ["4x"]}, "--gpus: .* 4xT4:16GiB"),
        ({"gpus": ["4xT4:16"]}, "--gpus: .* no unit"),
        ({"gpus": ["200xT4", "999999999xT4"]}, "at most 256"),
        ({"gpus": ["none", "1xT4"]}, "cannot be combined"),
        ({"engines": ["vm"]}, "--engine: .* choose from process"),
        ({"shared_paths": ["/no/such/folder"]}, "--shared-path: .* not a folder"),
        ({"run_as": "no-such-user"}, "--run-as: .* no user"),
    ],
)
def test_a_bad_flag_is_named_with_its_fix(flags, words):
    with pytest.raises(InputError, match=words):
        node_settings(ROOT, **flags)


def test_only_root_runs_tasks_as_another_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(InputError, match="only root"):
        node_settings(ROOT, run_as="root")


def test_variables_say_what_flags_say(tmp_path):
    arguments = ["--label=zone=eu", "--label=rack=row 4", "--gpus=2xRTX 4090:24GiB", "--gpus=1xT4"]
    arguments += ["--max-job-cpu=2", f"--shared-path={tmp_path}", "--shared-path=/"]
    env = {
        "BIDWIRE_NODE_LABEL": "zone=eu, rack=row 4",
        "BIDWIRE_NODE_GPUS": "2xRTX 4090:24GiB,1xT4",
        "BIDWIRE_NODE_MAX_JOB_CPU": "2",
        "BIDWIRE_NODE_SHARED_PATHS": f"{tmp_path}:/",
    }
    settings = node_settings(ROOT, **flags_from(arguments))
    assert settings.labels == {"zone": "eu", "rack": "row 4"}
    assert node_settings(ROOT, **flags_from(env=env)) == settings


def test_flags_pass_on_to_a_child_unchanged():
    flags = flags_from(["--name=--odd", "--label", "a=b", "--label", "c=", "--bid-hook", "echo '{}' $HOME"])
    assert flags_from(node_arguments(flags | {"url": "nats://127.0.0.1:1"})) == flags


def test_trusted_clients_are_named_as_a_jobs_owner_is():
    trust = node_settings(ROOT, **flags_from(["--trust", "bo, ada", "--trust", "cy.lee"])).trust
    assert trust == ("ada", "bo", subject_id("cy.lee"))
    assert is_trusted(subject_id("cy.lee"), trust) and not is_trusted("eve", trust)
    assert is_trusted("eve", node_settings(ROOT, trust=["ada", "*"]).trust)
    assert not is_trusted("eve", node_settings(ROOT).trust)
