"""What a task wrote can be had however it ended, and a node delivers by itself what it had to keep."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import bidwire
from bidwire_shared.model.resources import Resources
from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import Errands, inline
from tests.e2e.scene import is_gone, lines, paused

TRAIN = "echo $BIDWIRE_ATTEMPT > model; echo ready; [ $BIDWIRE_ATTEMPT != 1 ] || sleep 600"
TOO_LARGE = "yes | head -c 3000000 > model"


@pytest.fixture
def site(cluster, monkeypatch):
    cluster.start_nats()
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    with bidwire.Client(patience_s=PATIENCE_S) as client:
        made = Errands(cluster, client)
        made.defaults = {"outputs": ("model",)}
        yield made


def fetched(site, job, attempt):
    until(lambda: job.status().tasks[0].attempts[attempt - 1].result, "the attempt's result")
    folder = site.cluster.work / f"{job.id}-{attempt}"
    site.cluster.cli("get", job.id, "--attempt", attempt, "-o", folder)
    return (folder / "0/model").read_text()


def kill_everything(site, node):
    keeper = psutil.Process(int((site.state(node) / "keeper/lock").read_text()))
    site.cluster.nodes[node].kill()
    for process in [keeper, *keeper.children(recursive=True)]:
        process.send_signal(signal.SIGKILL)


def unpublished(site, node):
    return os.listdir(site.state(node) / "unpublished")


def test_an_eviction_and_a_lack_of_memory_leave_a_result(site):
    site.cluster.start_requester()
    site.add_node("a")
    hungry = "echo 1 > model; head -c 500000000 /dev/zero | tail"
    job = site.submit(hungry, resources=Resources(memory_bytes=50 * 2**20))
    assert (site.end(job).exit_code, site.results(job)) == (137, {"0/model": "1\n"})
    job = site.submit(TRAIN)
    site.printed(job, "ready")
    site.cluster.cli("drain", "a", "--evict")
    assert fetched(site, job, 1) == "1\n"


def test_a_node_that_returns_after_it_was_lost_delivers_its_attempts(site):
    site.cluster.start_requester('lost_after = "3s"')
    agent = site.add_node("a")
    failing = site.submit(TRAIN, on_lost="fail")
    site.printed(failing, "ready")
    with paused(agent):
        assert failing.wait(PATIENCE_S).state == "failed"
    assert fetched(site, failing, 1) == "1\n"

    moved = site.submit(TRAIN)
    site.printed(moved, "ready")
    kill_everything(site, "a")
    site.add_node("b")
    assert moved.wait(PATIENCE_S).state == "succeeded"
    agent.start()
    assert (fetched(site, moved, 1), site.results(moved)) == ("1\n", {"0/model": "2\n"})
    site.wait_until_tidy("a")


def test_a_node_refused_for_its_name_keeps_its_work_until_it_has_the_name_again(site):
    site.cluster.start_requester('lost_after = "3s"')
    agent = site.add_node("a")
    job = site.submit(TRAIN, on_lost="fail")
    site.printed(job, "ready")
    with paused(agent):
        job.wait(PATIENCE_S)
        other = site.cluster.add_node("a")
    assert agent.process.wait(PATIENCE_S) and "outputs stay here" in agent.log
    other.stop()
    agent.start()
    assert fetched(site, job, 1) == "1\n"


def test_work_outlives_the_keepers_record_of_it_as_after_a_power_cut(site):
    site.cluster.start_requester()
    agent = site.add_node("a")
    script = "mkdir real; echo 1 > real/m; ln -s $PWD/real/m model; echo ready; sleep 600"
    job = site.submit(script, on_lost="fail", inputs=(inline("data"),))
    site.printed(job, "ready")
    kill_everything(site, "a")
    (site.state("a") / "keeper/ledger").unlink()
    agent.start()
    assert fetched(site, job, 1) == "1\n"
    until(lambda: not unpublished(site, "a"), "the kept folder to go")


def test_a_full_store_holds_results_and_a_cancel_keeps_them_for_later(site, tmp_path):
    requester = site.cluster.start_requester('keep_files_size = "2MiB"')
    agent = site.add_node("a")
    held, removed, fresh = (site.submit(TOO_LARGE) for _ in range(3))
    shared = site.submit(TOO_LARGE, workdir=str(tmp_path))
    until(lambda: agent.log.count("holding a result") == 4, "the results to be held")
    (tmp_path / "model").write_text("edited while it was held")
    for job in removed, fresh, shared:
        job.cancel()
        assert job.wait(PATIENCE_S).state == "cancelled"
    assert site.end(site.submit("echo next > model", workdir=str(tmp_path))).state == "succeeded"
    until(lambda: len(unpublished(site, "a")) == 3, "the cancelled ones to be kept")
    assert held.status().state == "running"
    site.cluster.cli("rm", removed.id)
    agent.kill()
    requester.stop()
    site.cluster.start_requester()
    agent.start()
    assert site.end(held).state == "succeeded"
    until(lambda: not unpublished(site, "a"), "the kept folders to go")
    for job in held, fresh, shared:
        assert site.results(job) == {"0/model": "y\n" * 1_500_000}


@pytest.fixture
def open_folder():
    """Another user can write in it, unlike in pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.mark.parametrize("flags", [[], ["--run-as=nobody"]])
def test_a_result_that_could_not_be_published_follows_once_it_can(site, open_folder, flags):
    if flags and os.geteuid():
        pytest.skip("--run-as needs root")
    site.cluster.start_requester()
    agent = site.add_node("a", "--allow-path", open_folder, *flags)
    (open_folder / "results").touch()
    job = site.submit("echo 1 > model", publish=f"file://{open_folder}/results")
    assert "will try again" in site.end(job).error
    until(lambda: "for later" in agent.log, "a later try to fail too")
    (open_folder / "results").unlink()
    assert fetched(site, job, 1) == "1\n"
    until(lambda: not unpublished(site, "a"), "the kept folder to go")


def test_an_autoscaled_machine_stays_until_its_result_is_delivered(site):
    pool = '[pools.p.autoscale]\nprovider = "local"\nmax = 1\nmax_idle = "0.1s"\n'
    pool += 'node = {cpu = 1, memory = "1GiB"}\n'
    requester = site.cluster.start_requester(f'keep_files_size = "2MiB"\n{pool}')
    job = site.submit(f"{TOO_LARGE}; echo ready; sleep 600")
    site.printed(job, "ready")
    job.cancel()
    job.wait(PATIENCE_S)
    until(lambda: "cannot yet publish" in str(site.client.pools()), "the pool to say why it stays")
    [machine] = site.cluster.home.glob("launched/*/*")
    requester.stop()
    site.cluster.start_requester(pool)
    until(lambda: not machine.exists(), "the machine to go")
    assert site.results(job) == {"0/model": "y\n" * 1_500_000}


def test_a_task_that_down_kills_has_its_result_after_the_next_up(cluster):
    cluster.cli("up", "--detach")
    script = f"echo 1 > model; echo $$ > {cluster.tmp}/pid; sleep 600"
    job = cluster.submit("--upload", ".", "--output", "model", "--on-lost", "fail", "--shell", script)
    [pid] = until(lambda: lines(cluster.tmp / "pid"))
    cluster.cli("down", "--force")
    assert is_gone(int(pid))
    cluster.cli("up", "--detach")
    cluster.cli("wait", job, code=None)
    cluster.cli("get", job)
    assert (cluster.work / "results/0/model").read_text() == "1\n"


def test_a_temporary_cluster_whose_command_is_killed_leaves_the_tasks_outputs(cluster):
    script = f"echo 1 > model; touch {cluster.tmp}/ready; sleep 600"
    run = cluster.popen("run", "--upload", ".", "--output", "model", "--shell", script)
    until((cluster.tmp / "ready").exists)
    run.kill()
    [model] = until(lambda: list(cluster.tmp.glob("bidwire-unpublished-*/*/task/model")))
    assert model.read_text() == "1\n"


ONE_TASK_RUNS_ON = "echo {{index}} > model; [ {{index}} = 0 ] || sleep 600"


def test_a_temporary_cluster_writes_each_result_as_its_task_ends(cluster):
    flags = ("--upload", ".", "--count", "2", "--cpu", "0.1", "--output", "model")
    cluster.popen("run", *flags, "--shell", ONE_TASK_RUNS_ON)
    [model] = until(lambda: list(cluster.work.glob("results/*/0/model")))
    assert model.read_text() == "0\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_program_that_is_killed_leaves_its_temporary_clusters_results(cluster, number):
    program = f"""
import os, bidwire
with bidwire.TemporaryCluster() as cluster, bidwire.Client(cluster) as client:
    client.submit("echo 1 > model", inputs=["seed=data:,x"], outputs=["model"]).wait()
    os.kill(os.getpid(), {number:d})
"""
    assert subprocess.run([sys.executable, "-c", program], env=cluster.env, check=False).returncode == -number
    [model] = until(lambda: list(cluster.tmp.glob("bidwire-results-*/*/0/model")))
    assert model.read_text() == "1\n"
    until(lambda: [path.name for path in cluster.tmp.glob("bidwire-*")] == [model.parents[2].name])
    until(lambda: not cluster.processes(), "every process to end")


GETS_LESS_FAR = "mkdir out; [ $BIDWIRE_ATTEMPT = 2 ] || echo best > out/model; exit 1"


def test_a_temporary_cluster_keeps_an_earlier_attempts_outputs(cluster):
    ran = cluster.cli("run", "--upload=.", "--retries=1", "--output=out", "--shell", GETS_LESS_FAR, code=1)
    [model] = cluster.work.glob("results/*/attempt-1/0/out/model")
    assert model.read_text() == "best\n" and "attempt-N/" in ran.stderr


def test_get_names_the_other_attempts_that_have_outputs(site):
    site.cluster.start_requester()
    site.add_node("a")
    job = site.submit(GETS_LESS_FAR, outputs=("out",), retries=1)
    job.wait()
    assert "attempt 2 (failed); --attempt gives those of 1" in site.cluster.cli("get", job.id).stderr


@pytest.mark.parametrize("how", ["hang-up", "closed pipe"])
def test_a_trainer_can_save_when_the_user_of_a_temporary_cluster_goes(cluster, how):
    trainer = "trap 'sleep 0.3; echo saved > model; exit' TERM; while :; do echo step; sleep 0.1; done"
    run = cluster.popen("run", "--upload=.", "--output=model", "--shell", trainer)
    assert run.stdout.readline() == "step\n"
    run.send_signal(signal.SIGHUP) if how == "hang-up" else run.stdout.close()
    run.wait(PATIENCE_S)
    [model] = cluster.work.glob("results/*/0/model")
    assert model.read_text() == "saved\n"
