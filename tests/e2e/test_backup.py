"""`bidwire backup` and `restore`, and nodes that ran on past the backup."""

import contextlib
import os
import shutil

import psutil
import pytest
from msgspec.structs import replace

from bidwire.up.backup.file import PrivateFile, read_parts, writing
from bidwire.up.backup.take import take_backup
from bidwire_requester.store.envelopes import FORMAT
from bidwire_shared.errors import InputError
from tests.cluster import Cluster, until
from tests.e2e.scene import Held, attempts, finish, is_gone, lines, look


def stop_up(cluster):
    supervisor = psutil.Process(int((cluster.home / "up" / "lock").read_text()))
    supervisor.terminate()
    until(lambda: is_gone(supervisor.pid), "`up` to stop")


@pytest.fixture(scope="module")
def taken(module_cluster):
    """A stopped cluster's backup."""
    cluster, work = module_cluster, module_cluster.work
    (work / "in").write_bytes(os.urandom(1_500_000))
    (work / "settings.toml").write_text('secrets_key = "own.key"\nkeep_jobs_for = "90d"\n')
    flags = ("--config=settings.toml", "--name=head", f"--state-dir={work}/state", "--label=zone=eu")
    cluster.cli("up", "--detach", "--port=0", f"--allow-path={cluster.tmp}", *flags)
    cluster.token = cluster.cli("invite", "client", "ada").stdout
    with open(work / "settings.toml") as value:
        cluster.cli("secret", "set", "KEPT", stdin=value)
    cluster.done = cluster.submit("--upload=in", "--output=model", "--shell", "echo said; cp in model")
    script = 'cmp in "$0" && echo "$KEPT" | grep -q 90d'
    later = ("--select=zone=us", "--upload=in", "--secret=KEPT")
    cluster.queued = cluster.submit(*later, "--", "sh", "-c", script, work / "in")
    finish(cluster, cluster.done)
    cluster.cli("down")
    assert cluster.json("backup", "taken")["size_bytes"] == (work / "taken").stat().st_size
    assert not cluster.processes()
    return work / "taken"


def test_a_backup_brings_everything_back_in_another_home_and_for_another_user(taken, module_cluster, cluster):
    old = module_cluster
    assert taken.stat().st_mode & 0o777 == 0o600
    for name in ("settings.toml", "own.key"):
        (old.work / name).unlink()
    cluster.env |= {"LOGNAME": "successor"}
    report = cluster.json("restore", taken)
    assert {"role": "client", "name": "ada", "admin": False} in report["access"]
    assert report["unfinished_jobs"] == [old.queued]
    assert report["dropped_flags"] == [f"--state-dir={old.work}/state"]
    assert "ada (client)" in report["cannot_know"][0]
    assert "already has a cluster" in cluster.cli("restore", taken, code=125).stderr

    assert "--name=head" in cluster.cli("up", "--detach", "--label=zone=us").stderr
    assert cluster.cli("logs", old.done).stdout == "said\n"
    cluster.cli("get", old.done)
    assert next(cluster.work.rglob("model")).read_bytes() == (old.work / "in").read_bytes()
    assert finish(cluster, old.queued) == [("head", "succeeded")]
    cluster.cli("nodes", env={"BIDWIRE_TOKEN": old.token})


def test_a_restore_keeps_the_key_of_a_requester_that_has_its_own_server(taken, cluster):
    (key := cluster.home / "up" / "secrets.key").parent.mkdir(0o700, parents=True, exist_ok=True)
    key.write_bytes(b"the only copy")
    assert "already has a cluster" in cluster.cli("restore", taken, code=125).stderr
    assert key.read_bytes() == b"the only copy"


def test_no_backup_goes_where_a_colleagues_task_could_read_it(taken, module_cluster, monkeypatch):
    monkeypatch.setenv("BIDWIRE_HOME", str(module_cluster.home))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(InputError, match="--allow-path opens"):
        take_backup(module_cluster.tmp / "leak")


def rewritten(taken, path, change):
    with open(taken, "rb") as file, writing(path) as writer:
        for part in change(list(read_parts(file, taken))):
            writer.add(part)


def test_a_bad_file_is_refused_before_anything_changes(taken, cluster):
    data, bad, middle = taken.read_bytes(), cluster.work / "bad", taken.stat().st_size // 2

    def assert_refused(code):
        assert cluster.json("restore", bad, code=2)["error"]["code"] == code
        assert sorted(path.name for path in cluster.folder.iterdir()) == ["tmp", "work"]

    for code, contents in [
        ("damaged_backup", data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]),
        ("damaged_backup", data[:-1]),
        ("newer_backup", data.replace(b"backup 1", b"backup 2", 1)),
        ("not_a_backup", b"notes"),
    ]:
        bad.write_bytes(contents)
        assert_refused(code)
    rewritten(taken, bad, lambda parts: [replace(parts[0], store_format=FORMAT + 1), *parts[1:]])
    assert_refused("newer_backup")
    rewritten(taken, bad, lambda parts: [*parts, PrivateFile("access/../../../outside", b"")])
    assert_refused("damaged_backup")


def test_a_backup_that_fails_leaves_the_earlier_one(taken, tmp_path):
    shutil.copy(taken, earlier := tmp_path / "earlier")
    with pytest.raises(KeyboardInterrupt), writing(earlier):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["earlier"] and earlier.read_bytes() == taken.read_bytes()


@pytest.mark.slow
def test_a_node_that_ran_on_past_the_backup_works_for_the_restored_head(cluster, tmp_path_factory):
    work = cluster.work
    cluster.cli("up", "--detach", "--port=0", "--no-node")
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("node"))) as machine:
        token = {"BIDWIRE_TOKEN": cluster.cli("invite", "node", "b").stdout}
        with open(machine.folder / "log", "w") as log:
            machine.popen("node", "--cpu=2", env=token, stderr=log)
        goes_on, ends_later = Held(cluster, "--cpu=1").started(), Held(cluster, "--cpu=1").started()
        # It starts after the backup, and what that run writes must not pass for the next run's.
        script = (
            f"echo >>{work}/runs; wc -l <{work}/runs | tee run; until [ -e {work}/go ]; do sleep 0.1; done"
        )
        starts_later = cluster.submit("--cpu=1", "--output=run", "--shell", script)
        (work / "notes").write_text("mine")
        assert "is not a backup" in cluster.cli("backup", "notes", code=2).stderr
        cluster.cli("backup", "taken")

        cluster.cli("restart")
        ends_later.release()
        until(lambda: lines(work / "runs"), "the third job to start")
        unknown = Held(cluster, "--cpu=0").started()
        stop_up(cluster)
        (cluster.home / "up").rename(cluster.folder / "lost")
        assert "3 jobs had not ended, with 2 tasks running" in cluster.cli("restore", "taken").stdout
        cluster.cli("up", "--detach")

        until(lambda: is_gone(unknown.pids[0]), "the task that the head does not know to be stopped")
        until(lambda: len(lines(work / "runs")) == 2, "the third job to run again")
        assert [one["state"] for one in attempts(cluster, goes_on.id)] == ["running"]
        assert [one["state"] for one in attempts(cluster, starts_later)] == ["running"]
        assert attempts(cluster, starts_later)[0]["number"] > 1
        goes_on.release()
        (work / "go").touch()
        assert finish(cluster, goes_on.id) == finish(cluster, starts_later) == [("b", "succeeded")]
        assert finish(cluster, ends_later.id)[-1] == ("b", "succeeded")
        assert (len(goes_on.pids), len(ends_later.pids), len(look(cluster, "jobs"))) == (1, 2, 3)
        assert cluster.cli("logs", starts_later).stdout.strip() == "2"
        cluster.cli("get", starts_later, "--output=got")
        assert [path.read_text().strip() for path in (work / "got").rglob("run")] == ["2"]
