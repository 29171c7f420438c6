"""examples/training is evicted, times out and loses its node, and ends with the weights of a quiet run.

CI runs plain.py, with a package from an index on loopback. `make test-torch` runs train.py, whose packages
the nodes get as your own uv settings say.
"""

import contextlib
import os
import re
import shutil
import time
from unittest import mock

import psutil
import pytest

import bidwire
from tests.cluster import PATIENCE_S, processes_under, until
from tests.e2e.long_runs import printed, task
from tests.package_index import PackageIndex, wheel, write_files
from tests.places import ROOT

WITH_TORCH = bool(os.environ.get("TRAIN_WITH_TORCH"))
# Each node may have to download PyTorch.
WAIT_S = 1800 if WITH_TORCH else PATIENCE_S

# The attempts that are to be disturbed pause at each line, so that none finishes first.
SLOW_DOWN = """\
import builtins, os, time
if os.environ.get("BIDWIRE_ATTEMPT") in ("1", "2", "3"):
    builtins.print = lambda *words, real=print, **options: (real(*words, **options), time.sleep(0.1))
"""


@pytest.fixture
def job_file(cluster):
    path = cluster.work / "training/job.yaml"
    project = shutil.copytree(ROOT / "examples/training", path.parent)
    write_files(project, {"slow/sitecustomize.py": SLOW_DOWN})
    with contextlib.closing(PackageIndex()) as index:
        if not WITH_TORCH:
            index.add(wheel("alpha"))
            script = "import alpha\n" + (project / "plain.py").read_text()
            write_files(project, {"train.py": script, "requirements.txt": "alpha\n"})
            config = write_files(cluster.folder / "config", {"uv/uv.toml": 'python-downloads = "never"\n'})
            cluster.env |= {"UV_DEFAULT_INDEX": index.url_with_login, "XDG_CONFIG_HOME": str(config)}
        yield path


@pytest.fixture
def client(cluster, job_file):
    cluster.start_requester('lost_after = "6s"', wait=False)
    for name in "ab":
        cluster.add_node(name, "--cpu=1", "--state-dir", cluster.folder / name, wait=False)
    for daemon in cluster.daemons:
        daemon.wait_ready()
    with mock.patch.dict(os.environ, cluster.env), bidwire.Client(patience_s=PATIENCE_S) as made:
        yield made


def training_node(job, number):
    """Wait until that attempt has made a step."""

    def trains():
        assert job.status().state != "failed", task(job).attempts
        return len(task(job).attempts) >= number and "loss" in printed(job, 0, number)

    until(trains, f"attempt {number} to train", WAIT_S)
    return task(job).attempts[number - 1].node


def time_out_soon(job):
    """False if the attempt had run longer than that by the time the update arrived."""
    ran_s = time.time() - task(job).attempts[-1].started_at.timestamp()
    try:
        job.update(timeout=f"{ran_s + 1:.1f}s")
    except bidwire.BidwireError:
        return False
    return True


def kill_node(cluster, name):
    """The agent, the keeper and the task, none of which gets to say or save anything."""
    cluster.nodes[name].kill()
    doomed = processes_under(cluster.folder / name)
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


def test_a_disturbed_run_ends_with_the_same_weights(cluster, job_file, client):
    command = ("python", "train.py", "--steps=1500", "--log-every=1", "--save-every=1.5")
    flags = ("--checkpoint-every=0.2s", "--env=PYTHONPATH=slow")
    run = cluster.popen("run", "-f", job_file, *flags, "--", *command)
    job = client.job(until(client.jobs, "the job")[0].id)
    first = training_node(job, 1)
    shutil.rmtree(job_file.parent)

    client.drain(first, evict=True)
    second = training_node(job, 2)

    # With both nodes drained, the next attempt waits until it has its time back.
    client.drain(second)
    until(lambda: time_out_soon(job), "a shorter timeout")
    until(lambda: task(job).state == "queued", "the timeout")
    job.update(timeout="12h")
    client.resume(second)
    assert training_node(job, 3) == second

    until(lambda: task(job).checkpoint.attempt == 3, "a save at an interval")
    kill_node(cluster, second)
    client.resume(first)
    output, errors = run.communicate(timeout=WAIT_S)
    assert run.returncode == 0, errors

    attempts = task(job).attempts
    print(cluster.cli("status", job.id).stdout, *re.findall(r"(?:start|stop|accuracy).*", output), sep="\n")
    assert first != second
    assert [each.node for each in attempts] == [first, second, second, first]
    assert [each.state for each in attempts] == ["cancelled", "failed", "lost", "succeeded"]
    assert [each.error.split()[0] for each in attempts[:2]] == ["evicted", "timed"]
    starts = [int(step) for step in re.findall(r"starting at step (\d+)", output)]
    stops = [int(step) for step in re.findall(r"stopped at step (\d+)", output)]
    assert starts[:3] == [0, *stops]
    assert starts[3] > starts[2]

    quiet = client.job(cluster.cli("rerun", job.id, "--env=PYTHONPATH=").stdout.strip())
    assert len(quiet.wait(WAIT_S).tasks[0].attempts) == 1
    lines = quiet.stdout().decode().splitlines()
    assert lines[0].startswith("starting at step 0 ")
    assert set(re.findall(r"^(?:step|accuracy) .*", output, re.M)) <= set(lines)
    assert float(re.match(r"accuracy (.*),", lines[-1])[1]) > 0.9
    [model], [quiet_model] = (each.get(cluster.work / each.id)[0].glob("out/*") for each in (job, quiet))
    assert model.read_bytes() == quiet_model.read_bytes()
