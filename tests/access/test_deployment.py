"""compose.yaml and the systemd units, with no Docker and no systemd. tests/vm has the real ones."""

import json
import re
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import click
import pytest
import yaml

from bidwire.cli import cli
from bidwire.local.nats.programs import find_server
from tests.cluster import BIDWIRE, until
from tests.nats_cluster import free_ports
from tests.places import ROOT

COMPOSE = ROOT / "compose.yaml"


@pytest.fixture
def passwords(tmp_path):
    # One that NATS would read as a number, on a line that has no end.
    (tmp_path / ".env").write_text("ADMIN_PASSWORD=4e2f")
    subprocess.run([ROOT / "deploy" / "make-passwords"], cwd=tmp_path, check=True)
    return dict(line.split("=") for line in (tmp_path / ".env").read_text().splitlines())


def services(passwords, replacements=()):
    text = re.sub(r"\$\{(\w+):\?[^}]*\}", lambda match: passwords[match[1]], COMPOSE.read_text())
    return yaml.safe_load(replaced(text, replacements))["services"]


def replaced(text, replacements):
    for old, new in replacements:
        text = text.replace(old, new)
    return text


def test_passwords_are_private_distinct_and_kept(passwords, tmp_path):
    assert stat.S_IMODE((tmp_path / ".env").stat().st_mode) == 0o600
    assert len(set(passwords.values())) == 4 and passwords["ADMIN_PASSWORD"] == "4e2f"


def test_compose_accepts_the_file_but_not_without_passwords(passwords, tmp_path):
    program = shutil.which("docker-compose")
    if not program:
        pytest.skip("docker-compose is not on PATH")

    def config(env_file):
        command = [program, "--file", COMPOSE, "--env-file", env_file, "config", "--format", "json"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    rendered = json.loads(config(tmp_path / ".env").stdout)["services"]
    for name, service in services(passwords).items():
        assert (rendered[name]["command"], rendered[name]["environment"]) == (
            service["command"],
            service["environment"],
        )
    (tmp_path / "empty").touch()
    refused = config(tmp_path / "empty")
    assert refused.returncode and "deploy/make-passwords" in refused.stderr


def test_the_services_own_commands_make_a_healthy_cluster_that_runs_jobs(passwords, cluster):
    if not (shutil.which("wget") and Path("/proc/net/tcp").exists()):
        pytest.skip("the health checks need wget and Linux")
    port, monitor = free_ports(2)
    config = cluster.folder / "nats.conf"
    replacements = [
        ("nats:4222", f"127.0.0.1:{port}"),
        (":107E ", f":{port:04X} "),
        (":8222", f":{monitor}"),
        ("/etc/nats/bidwire.conf", str(config)),
        ('"/data"', f'"{cluster.folder}/data"'),
    ]
    config.write_text(replaced((ROOT / "deploy" / "nats.conf").read_text(), replacements))
    all_services = services(passwords, replacements)
    programs = {"bidwire": BIDWIRE, "nats-server": find_server()}

    def start(name, program, *arguments):
        env = cluster.env | all_services[name]["environment"] | {"BIDWIRE_HOME": f"{cluster.folder}/{name}"}
        return subprocess.Popen([programs.get(program, program), *arguments], env=env, cwd=cluster.work)

    def healthy(name):
        return start(name, *all_services[name]["healthcheck"]["test"][1:]).wait() == 0

    assert not any(map(healthy, all_services))
    cluster.nats = start("nats", *all_services["nats"]["command"], "--addr=127.0.0.1", f"--port={port}")
    until(lambda: healthy("nats"))
    daemons = [start(name, "bidwire", *all_services[name]["command"]) for name in list(all_services)[1:]]
    host = {"BIDWIRE_URL": f"nats://admin:{passwords['ADMIN_PASSWORD']}@127.0.0.1:{port}"}

    def ready():
        assert [daemon.poll() for daemon in daemons] == [None] * len(daemons)
        # Outside containers, a node's health check also passes on any other process's connection.
        return all(map(healthy, all_services)) and len(cluster.json("nodes", env=host)) == 2

    until(ready)
    assert cluster.cli("run", "--gpu=1", "--", "printenv", "BIDWIRE_NODE", env=host).stdout == "gpu-node\n"
    assert start("requester", "bidwire", "run", "--select=name=cpu-node", "--", "true").wait() == 0
    for process in *daemons, cluster.nats:
        process.kill()
        process.wait()


def test_the_image_gets_every_package():
    copied = {
        word
        for line in re.findall(r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text(), re.M)
        for word in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= copied


def test_the_requesters_unit_has_a_command_that_bidwire_accepts_and_spares_the_tasks():
    lines = (ROOT / "deploy" / "systemd" / "bidwire-requester.service").read_text().splitlines()
    _, command, *arguments = shlex.split(next(line for line in lines if line.startswith("ExecStart=")))
    assert command == "requester"
    cli.get_command(click.Context(cli), command).make_context(command, arguments)
    assert "KillMode=process" in lines
