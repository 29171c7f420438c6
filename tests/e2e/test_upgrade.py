"""What the last release stored and started, on nats-server 2.9.10, goes on under today's code and server."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.cluster import until
from tests.last_release import old_code, old_server

TRAINING = """
echo start >> {0}/starts; echo before
until [ -e {0}/go ]; do sleep 0.05; done
echo after; cp in/data model
"""
# A requester takes a snapshot once the journal has grown by 8 MiB.
FILL_THE_JOURNAL = """
import bidwire
with bidwire.Client() as client:
    for n in range(100):
        client.submit(["true"], env={"A": "x" * 50_000, "B": "y" * 50_000}).wait()
"""


def stop_up(cluster):
    supervisor = psutil.Process(int((cluster.home / "up" / "lock").read_text()))
    supervisor.terminate()
    until(lambda: supervisor not in cluster.processes(), "`up` to stop")


def has_snapshot(cluster):
    blocks = cluster.home.glob("up/nats/jetstream/*/streams/*[sS][nN][aA][pP]*/msgs/*.blk")
    return sum(block.stat().st_size for block in blocks) > 1000


@pytest.mark.timeout(300)
def test_a_store_tokens_flags_and_a_running_task_survive_the_upgrade(cluster):
    today = cluster.env
    cluster.env = today | old_code(cluster.folder / "old") | {"BIDWIRE_NATS_SERVER": old_server()}
    work = cluster.work
    (work / "in").mkdir()
    (work / "in" / "data").write_bytes(data := os.urandom(1_500_000))
    (work / "keep.toml").write_text('keep_jobs_for = "90d"')
    flags = ("--listen=127.0.0.1", "--config=keep.toml", "--name=head", "--label=zone=eu", "--cpu=4")
    assert "cannot sync" in cluster.cli("up", "--detach", "--port=0", *flags).stderr
    ada = {"BIDWIRE_TOKEN": cluster.cli("invite", "client", "ada").stdout}
    (work / "node.token").write_text(cluster.cli("invite", "node", "later").stdout)

    def submit(script, *more):
        return cluster.cli(
            "submit", "--upload=in", "--output=model", *more, "--shell", script, env=ada
        ).stdout.strip()

    in_snapshot = submit("echo out; echo err >&2; cp in/data model")
    cluster.cli("wait", in_snapshot)
    subprocess.run([sys.executable, "-c", FILL_THE_JOURNAL], env=cluster.env, cwd=work, check=True)
    until(lambda: has_snapshot(cluster), "a snapshot")
    failed = submit("echo out; cp in/data model; exit 3")
    cluster.cli("wait", failed, code=1)
    running = submit(TRAINING.format(work), "--cpu=4")
    until(lambda: cluster.cli("logs", running).stdout == "before\n", "the task to run")
    queued = submit("cp in/data model")
    (keeper,) = cluster.processes_with("compute_node.keeper")
    listed = {job["id"]: job["state"] for job in cluster.json("jobs", "--limit=200")}
    assert (len(listed), listed[queued]) == (104, "queued")
    stop_up(cluster)

    cluster.env = today
    said = cluster.cli("up", "--detach", cwd=cluster.tmp).stderr
    assert f"--config={work}/keep.toml" in said and "up at tls://127.0.0.1:" in said
    assert (
        "Version:  2.9.10"
        not in (cluster.home / "up" / "nats.log").read_text().rpartition("Starting nats")[2]
    )
    assert {job["id"]: job["state"] for job in cluster.json("jobs", "--limit=200", env=ada)} == listed
    assert [(node["name"], node["labels"]["zone"]) for node in cluster.json("nodes")] == [("head", "eu")]
    assert keeper.is_running()
    assert "too old to change a timeout" in cluster.cli("update", running, "--timeout=2h", code=2).stderr

    cluster.popen("node", "--join=node.token", stderr=subprocess.DEVNULL)
    cluster.cli("wait", queued)
    (work / "go").touch()
    cluster.cli("wait", running)
    assert (work / "starts").read_text() == "start\n"
    until(lambda: keeper not in cluster.processes(), "the idle keeper to be replaced")
    cluster.cli("run", "--select=name=head", "--", "true", env=ada)
    assert cluster.cli("logs", running).stdout == "before\nafter\n"
    assert cluster.cli("logs", failed).stdout == "out\n"
    logs = cluster.cli("logs", in_snapshot)
    assert logs.stdout == "out\n" and "err\n" in logs.stderr
    for job in (in_snapshot, failed, queued, running):
        (target := work / job).mkdir()
        cluster.cli("get", job, env=ada, cwd=target)
        assert [path.read_bytes() == data for path in target.rglob("model")] == [True]


def test_down_counts_and_stops_the_tasks_of_the_last_releases_keeper(cluster):
    today = cluster.env
    cluster.env = today | old_code(cluster.folder / "old")
    cluster.cli("up", "--detach", "--port=0")
    job = cluster.cli("submit", "--shell", "echo $$; exec sleep 600").stdout.strip()
    task = psutil.Process(int(until(lambda: cluster.cli("logs", job).stdout, "the task to run")))
    keeper = task.parent()
    assert "compute_node.keeper" in keeper.cmdline()
    stop_up(cluster)

    cluster.env = today
    assert "1 task still running" in cluster.cli("down", code=125).stderr
    cluster.cli("down", "--force")
    assert not task.is_running()
    assert keeper not in cluster.processes()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_changelogs_steps_upgrade_a_lab_and_its_copy_leads_back(cluster):
    today, work = cluster.env, cluster.work
    old = cluster.env = today | old_code(cluster.folder / "old") | {"BIDWIRE_NATS_SERVER": old_server()}
    cluster.cli("up", "--detach", "--port=0", "--listen=127.0.0.1", "--no-node")
    token = {"BIDWIRE_TOKEN": cluster.cli("invite", "client", "ada").stdout}
    (work / "node.token").write_text(cluster.cli("invite", "node", "gpu").stdout)

    def start_node(*flags):
        home = {"BIDWIRE_HOME": str(cluster.folder / "gpu")}
        return cluster.popen("node", "--join=node.token", *flags, env=home, stderr=subprocess.DEVNULL)

    def old_client(*args, **options):
        return cluster.cli(*args, env=old | token, **options).stdout.strip()

    node = start_node()
    (work / "in").mkdir()
    (work / "in" / "data").write_text("weights")
    submit = "submit", "--upload=in", "--output=model", "--shell"
    old_client("wait", done := old_client(*submit, "cp in/data model"))
    running = old_client(*submit, TRAINING.format(work))
    until(lambda: old_client("logs", running) == "before", "the task to run")
    stop_up(cluster)
    shutil.copytree(cluster.home / "up", copy := cluster.folder / "up-0.1")

    cluster.env = today
    cluster.cli("up", "--detach")
    until(lambda: [view["connected"] for view in cluster.json("nodes")] == [True], "the old node")
    assert "gpu: runs 0.1.0" in cluster.cli("doctor", code=1).stdout
    assert "never fetched" in cluster.cli("rm", done, code=2).stderr
    waiting = old_client(*submit, "cp in/data model")
    assert "cannot confine" in cluster.cli("why", waiting).stdout

    node.terminate()
    node.wait()
    node = start_node("--trust=ada")
    old_client("wait", waiting)
    (work / "go").touch()
    old_client("wait", running)
    assert (work / "starts").read_text() == "start\n"
    assert old_client("logs", running) == "before\nafter"
    for job in done, running, waiting:
        old_client("get", job, "-o", job)
        assert (work / job / "0/model").read_text() == "weights"
    until(lambda: not cluster.cli("doctor", code=None).returncode, "the doctor to find nothing")

    node.terminate()
    node.wait()
    cluster.cli("down")
    shutil.rmtree(cluster.home / "up")
    copy.rename(cluster.home / "up")
    cluster.env = old
    cluster.cli("up", "--detach", "--listen=127.0.0.1", "--no-node")
    start_node(f"--state-dir={cluster.folder / 'again'}")
    old_client("get", done, "-o", "back")
    assert (work / "back/0/model").read_text() == "weights"
    old_client("wait", old_client(*submit, "cp in/data model"))
