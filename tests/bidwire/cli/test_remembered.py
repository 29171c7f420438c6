"""A restart of `up` or `node` changes nothing."""

import json
import os
import signal

import pytest

from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.up.last_flags import last_up_flags
from bidwire.up.plan import Plan, write_plan
from tests.cluster import until


def reboot(cluster):
    def kill_all():
        for process in (found := cluster.processes()):
            process.send_signal(signal.SIGKILL)
        return not found

    until(kill_all)


def labels(cluster):
    return {node["name"]: node["labels"] for node in cluster.json("nodes") if node["connected"]}


def run_node(cluster, *flags, **options):
    """Start a node, and stop it once it has joined. Gives what it said, and how the cluster saw it."""
    node, said = cluster.popen("node", *flags, **options), ""
    while "joined the cluster" not in said:
        said += (line := node.stderr.readline())
        assert line, said
    (view,) = [one for one in cluster.json("nodes") if one["connected"]]
    node.terminate()
    node.communicate()
    return said, view


def test_a_plain_up_after_a_reboot_is_the_same_cluster(cluster):
    (cluster.work / "data").mkdir()
    (cluster.work / "data" / "file").write_text("input\n")
    (config := cluster.work / "one.toml").write_text("max_queued_jobs = 1")
    (cluster.work / "hook.sh").write_text("echo {}")
    first = cluster.cli(
        *("up", "-d", "--port=0", "--listen=127.0.0.1", "--config=one.toml", "--name=head"),
        *("--allow-path=data", "--bid-hook=sh hook.sh"),
        env={"BIDWIRE_NODE_LABEL": "zone=eu", "BIDWIRE_PREFIX": "lab"},
    )
    assert "remembered" not in first.stderr
    waiting = cluster.submit("--", "sleep", "1000")
    reboot(cluster)

    config.rename(moved := cluster.work / "moved.toml")
    assert f"{config}: cannot read the configuration" in cluster.cli("up", "-d", code=2).stderr
    moved.rename(config)
    cluster.cli("up", "-d", "--label=zone=us", "--memory=8", code=2)

    remembered, up_at = cluster.cli("up", "-d", cwd=cluster.tmp).stderr.splitlines()
    assert f"--config={config}" in remembered and "--reset" in remembered
    assert up_at == first.stderr.strip()
    assert labels(cluster)["head"]["zone"] == "eu"
    cluster.cli("submit", "--", "true", code=125)
    cluster.cli("cancel", waiting)
    read = cluster.cli("run", f"--input=file=file://{cluster.work}/data/file", "--", "cat", "file")
    assert read.stdout == "input\n"


def test_up_overrides_and_forgets_flag_by_flag_and_reset_forgets_all(cluster):
    def restart(*flags):
        cluster.cli("down")
        return cluster.cli("up", "-d", *flags).stderr

    restart("--port=0", "--listen=127.0.0.1", "--no-node")
    assert "--unset no-node" in cluster.cli("up", "-d", "--cpu=2", code=2).stderr
    assert "names no flag" in cluster.cli("up", "-d", "--unset=lissen", code=2).stderr
    assert "up at tls://" in restart("--unset", "no-node", "--name=a", "--label=x=1", "--label=y=1")
    assert "up at nats://" in restart("--unset", "--listen", "--label=x=2")
    assert (labels(cluster)["a"]["x"], labels(cluster)["a"].get("y")) == ("2", None)
    assert "remembered" not in restart("--reset")
    assert list(labels(cluster)) == [os.uname().nodename]
    assert not list(cluster.home.glob("node-flags/*"))


def test_each_node_has_its_own_flags(cluster):
    cluster.start_requester()
    run_node(cluster, "--name=b", "--label=zone=eu", "--cpu=3", env={"BIDWIRE_NODE_CPU": "1"})
    said, view = run_node(cluster, env={"BIDWIRE_NODE_CPU": "1"})
    assert "remembered flags --cpu=3 --label=zone=eu --name=b " in said
    assert (view["name"], view["labels"]["zone"], view["total"]["cpu_milli"]) == ("b", "eu", 3000)
    _, view = run_node(cluster, env={"BIDWIRE_NODE_CPU": "2"})
    assert (view["labels"]["zone"], view["total"]["cpu_milli"]) == ("eu", 2000)

    assert "zone" not in run_node(cluster, "--name=c")[1]["labels"]
    assert "'b', 'c': choose one with --name" in cluster.cli("node", code=2).stderr
    assert "zone" not in run_node(cluster, "--name=b", "--reset")[1]["labels"]
    assert "zone" not in run_node(cluster, "--name=b")[1]["labels"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run tasks as another user")
def test_a_joined_node_keeps_its_user_and_its_log_format(cluster):
    cluster.start_requester()
    token = cluster.token("node", "far").encode()
    far = {"BIDWIRE_HOME": str(cluster.folder / "far"), "BIDWIRE_URL": ""}
    for folder in (cluster.folder, *cluster.folder.parents[:2]):
        folder.chmod(folder.stat().st_mode | 0o011)
    run_node(cluster, "--join", token, "--run-as=nobody", "--log-format=json", env=far)
    node = cluster.popen("node", env=far)
    assert "--run-as=nobody" in json.loads(node.stderr.readline())["event"]
    assert cluster.cli("run", "--workdir=/", "--", "id", "-un").stdout == "nobody\n"


def test_a_password_in_a_remembered_address_is_not_shown(cluster):
    cluster.start_requester()
    credentials = cluster.login("node", "b").credentials
    url = cluster.nats.url.replace("://", f"://{credentials.user}:{credentials.password}@")
    own = {"BIDWIRE_HOME": str(cluster.folder / "own"), "BIDWIRE_URL": ""}
    run_node(cluster, "--name=b", f"--url={url}", env=own)
    said, _ = run_node(cluster, env=own)
    assert f"--url={cluster.nats.url}" in said and credentials.password not in said


def earlier_up(home, url, public_url, *flags):
    """What the last release left after `down`."""
    LocalIssuer(home / "up").prepare(url, public_url, "bidwire")
    write_plan(home / "up", Plan(1, 4222, "json", [], flags=list(flags)))


@pytest.mark.parametrize(
    ("own", "public", "listen"),
    [
        ("nats://127.0.0.1:4222", "nats://127.0.0.1:4222", None),
        ("tls://127.0.0.1:4222", "tls://127.0.0.1:4222", ["127.0.0.1"]),
        ("tls://127.0.0.1:4222", "tls://192.0.2.1:4222", ["0.0.0.0"]),
        ("tls://192.0.2.1:4222", "tls://192.0.2.1:4222", ["192.0.2.1"]),
        ("tls://192.0.2.1:4222", "tls://head.example:4222", ["head.example"]),
    ],
)
def test_flags_are_taken_over_from_an_earlier_release(bidwire_home, own, public, listen):
    earlier_up(bidwire_home, own, public, "--config=/a=b.toml", "--no-node")
    flags = last_up_flags().flags
    assert flags.pop("--listen", None) == listen
    assert flags == {"--config": ["/a=b.toml"], "--no-node": [], "--log-format": ["json"]}


def test_a_relative_path_of_an_earlier_release_is_not_guessed(cluster):
    earlier_up(cluster.home, "nats://127.0.0.1:1", "nats://127.0.0.1:1", "--allow-path=.")
    assert "give --allow-path again" in cluster.cli("up", "-d", code=2).stderr
