"""`up` on a head whose disk fills. The disk is a small tmpfs."""

import contextlib
import os
import subprocess

import psutil
import pytest

from bidwire.local.nats.output import ServerOutput
from tests.cluster import until


@pytest.fixture
def head(cluster):
    """Only the home is on the small disk, so the node has room."""
    cluster.home.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", cluster.home]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("it needs the right to mount a tmpfs")
    try:
        cluster.cli("up", "--detach", "--port=0", f"--state-dir={cluster.folder}/node")
        until((cluster.home / "up" / "ballast").exists)
        yield cluster
    finally:
        cluster.close()
        subprocess.run(["umount", "--lazy", cluster.home], check=True)


def fill(head):
    with contextlib.suppress(OSError), (head.home / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**20))


def free(head):
    (head.home / "filler").unlink()


def server(head):
    with contextlib.suppress(psutil.NoSuchProcess):  # It is being restarted.
        return next((one for one in head.processes() if one.name() == "nats-server"), None)
    return None


def fill_until_the_ballast_is_gone(head):
    """Small writes fit into the files' last pages for a while, so jobs keep coming."""
    offered = []

    def is_gone():
        fill(head)
        if not offered or offered[-1].poll() is not None:
            offered.append(head.popen("submit", f"--env=PAD={'x' * 20_000}", "--", "echo", "late"))
        return not (head.home / "up" / "ballast").exists()

    until(is_gone)
    return offered


def test_the_cluster_goes_on_once_there_is_space_and_loses_no_acknowledged_job(head):
    jobs = [head.submit("--", "echo", "late")]
    head.cli("wait", *jobs)
    first = server(head)
    offered = fill_until_the_ballast_is_gone(head)
    fill(head)
    free(head)
    until(lambda: server(head) not in (None, first), "NATS to be restarted")
    jobs += [job.strip() for one in offered if (job := one.communicate()[0])]
    jobs.append(until(lambda: head.cli("submit", "--", "echo", "late", code=None).stdout).strip())
    head.cli("wait", *jobs)
    assert [head.cli("logs", job).stdout for job in jobs] == ["late\n"] * len(jobs)
    until((head.home / "up" / "ballast").exists)


def test_a_task_that_prints_while_the_disk_is_full_ends_with_all_its_output(head):
    script = "touch began; until [ -e go ]; do sleep 0.05; done; seq 100000; touch printed"
    job = head.submit("--shell", script)
    until((head.work / "began").exists)
    fill(head)
    (head.work / "go").touch()
    until((head.work / "printed").exists)
    until(lambda: not (head.home / "up" / "ballast").exists(), "a write to fail")
    free(head)
    head.cli("wait", job)
    assert head.cli("logs", job).stdout.split() == [str(n + 1) for n in range(100_000)]


def test_up_starts_on_a_full_disk_or_says_what_to_free(head):
    job = head.submit("--", "echo", "kept")
    head.cli("wait", job)
    head.cli("down")
    fill(head)
    head.cli("up", "--detach")
    assert head.cli("logs", job).stdout == "kept\n"
    fill(head)
    head.cli("down")
    fill(head)
    assert f"the disk of {head.home} is full: free" in head.cli("up", "--detach", code=125).stderr
    free(head)
    head.cli("up", "--detach")
    assert head.cli("logs", job).stdout == "kept\n"


@pytest.mark.parametrize(
    ("line", "is_failure"),
    [
        (
            "[ERR] JetStream failed to store a msg on stream 'A > x': write 1.blk: no space left on device",
            True,
        ),
        ("[ERR] Filestore [x] Critical write error: write 1.blk: input/output error", True),
        ('[ERR] 127.0.0.1:5 - cid:7 - authentication error - User "no space left on device"', False),
        ("[INF] Server is ready", False),
    ],
)
def test_only_a_failed_write_calls_for_a_restart(tmp_path, line, is_failure):
    output = ServerOutput(str(tmp_path / "log"))
    for _ in range(2):
        os.write(output.fd, f"{line}\n".encode())
        output.pass_on()
    os.close(output.fd)
    assert output.has_failed == is_failure
    assert (tmp_path / "log").read_text() == f"{line}\n" * 2
