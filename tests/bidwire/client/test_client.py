"""The Python client on a real cluster."""

import asyncio
import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bidwire import AsyncClient, Client, ClusterError, InputError, TemporaryCluster
from tests.cluster import processes_under
from tests.places import ROOT


@pytest.fixture(scope="module")
def url(module_cluster):
    module_cluster.start_requester()
    module_cluster.add_node("a", "--cpu", "4", "--gpus", "none")
    return module_cluster.url


@pytest.fixture
def client(url):
    with Client(url) as made:
        yield made


def test_a_handle_gives_the_result_and_the_output(client):
    job = client.submit("echo $WORD; echo oops >&2; exit 3", env={"WORD": "hi"}, cpu=0.5)
    status = job.wait()
    assert (status.id, status.state, status.tasks[0].attempts[0].exit_code) == (job.id, "failed", 3)
    assert job.stdout() == b"hi\n"
    assert {o.stream: o.data for o in job.logs()} == {"stdout": b"hi\n", "stderr": b"oops\n"}
    assert job.why().state == "failed"
    assert "awarded" in {event.event for event in client.bids(job=job)}


def test_a_job_comes_from_a_file_too(client, tmp_path):
    (tmp_path / "job.yaml").write_text("command: [echo, filed]\n")
    job = client.submit(tmp_path / "job.yaml")
    assert [status.state for status in job.watch()][-1] == "succeeded"
    assert job.stdout() == b"filed\n"
    assert client.submit(tmp_path / "job.yaml", name="over", cpu=2).status().spec.resources.cpu_milli == 2000


def test_stdout_is_the_last_attempts(client):
    job = client.submit("echo $BIDWIRE_ATTEMPT; test $BIDWIRE_ATTEMPT = 2")
    assert job.wait().state == "failed"
    assert job.retry().changed == 1
    assert job.wait().state == "succeeded"
    assert job.stdout() == b"2\n"


def test_a_timeout_cancels_nothing(client):
    job = client.submit(["true"], select="zone=nowhere")
    assert job.never_fits
    for timeout in (0, 0.1):
        with pytest.raises(TimeoutError, match=job.id):
            job.wait(timeout)
    assert job.cancel().changed == 1
    assert job.wait(0).state == "cancelled"


def test_a_handle_stays_with_its_job_when_the_name_is_used_again(client):
    first = client.submit(["true"], name="twice")
    found = client.job("twice")
    second = client.submit(["false"], name="twice")
    assert found == first
    ended = client.wait_many([found, "twice", second.id, first.id[:12]])
    assert [job.state for job in ended] == ["succeeded", "failed", "failed", "succeeded"]
    with pytest.raises(InputError, match="absent"):
        client.job("absent")


def test_a_listed_job_and_numpys_integers_are_taken_as_arguments(client):
    job = client.submit("echo $BIDWIRE_TASK_INDEX", count=3)
    (listed,) = client.jobs(limit=1)
    assert client.wait(listed).id == job.id
    assert client.stdout(listed, np.argmin([0.3, 0.1, 0.2])) == b"1\n"
    mask = np.array([True, False, True])
    assert [task.index for task in job.status(tasks=np.flatnonzero(mask)).tasks] == [0, 2]
    with pytest.raises(InputError, match="whole number"):
        job.cancel(tasks=mask.tolist())


def test_one_job_is_not_taken_for_a_list_of_them(client):
    job = client.submit(["true"])
    for one in (job, job.id):
        with pytest.raises(InputError, match="use `wait` for one"):
            client.wait_many(one)
    for one in ("true", {"command": "true"}, Path("job.yaml")):
        with pytest.raises(InputError, match="use `submit` for one"):
            client.submit_many(one)


def test_more_jobs_than_one_request_holds_are_waited_for_and_listed(client):
    jobs = client.submit_many({"command": ["true"], "cpu": 0.25} for _ in range(1100))
    assert [(s.id, s.state) for s in client.wait_many(jobs)] == [(job.id, "succeeded") for job in jobs]
    assert [job.id for job in client.jobs(limit=1100)] == [job.id for job in reversed(jobs)]


def test_status_pages_through_every_chosen_task(client):
    job = client.submit(["true"], count=25_000, select="zone=nowhere")
    assert len(job.status().tasks) == 1000
    assert [task.index for task in job.status(tasks="5000-24999").tasks] == list(range(5000, 25_000))
    job.cancel()


def test_threads_share_a_client(client):
    def echo(number):
        job = client.submit(["echo", str(number)])
        job.wait()
        return int(job.stdout())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(16))) == list(range(16))


@pytest.mark.anyio
async def test_both_clients_work_inside_a_running_loop(url):
    with Client(url) as blocking:
        assert blocking.submit(["true"]).wait().state == "succeeded"
    async with AsyncClient(url) as client:
        jobs = await asyncio.gather(*(client.submit(["echo", word]) for word in "ab"))
        assert [[o.data async for o in job.logs(follow=True)] for job in jobs] == [[b"a\n"], [b"b\n"]]


def test_files_go_out_and_come_back_through_a_temporary_cluster(tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (tmp_path / "in").write_text("sent ")
    cluster = TemporaryCluster({"cpu": 2, "gpus": "1xT4:16GiB", "engines": "process"})
    with cluster, Client(cluster) as client:
        fields = {"upload": tmp_path / "in", "matrix": {"n": [1, 2]}, "outputs": "out", "gpu": 0.5}
        job = client.submit("cat in > out; echo {{n}} >> out", **fields)
        assert [task.parameters for task in job.wait().tasks] == [{"n": "1"}, {"n": "2"}]
        folders = job.get(tmp_path / "got")
        assert [(pool.nodes, pool.total.gpu_milli) for pool in client.pools()] == [(1, 1000)]
        assert client.usage(by="day") == []
    assert [(folder / "out").read_text() for folder in folders] == ["sent 1\n", "sent 2\n"]
    assert (processes_under(scratch), list(scratch.iterdir())) == ([], [])
    with pytest.raises(ClusterError, match="not running"):
        Client(cluster)


@pytest.mark.anyio
async def test_a_temporary_cluster_runs_in_the_callers_loop_and_lets_its_error_through():
    with pytest.raises(InputError, match="no flag 'cpus'"):
        TemporaryCluster({"cpus": 2})
    with pytest.raises(KeyError, match="hi"):
        async with TemporaryCluster({"engines": "process"}) as cluster, AsyncClient(cluster) as client:
            job = await client.submit(["printf", "hi"])
            await job.wait()
            raise KeyError(await job.stdout())


def test_the_manuals_first_example_prints_what_the_manual_says(tmp_path):
    page = (ROOT / "docs" / "guides" / "python.md").read_text()
    code, printed = re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)[:2]
    assert subprocess.check_output([sys.executable, "-P", "-c", code], cwd=tmp_path, text=True) == printed


ABANDONS = """
import os, signal, sys, bidwire
client = bidwire.Client(sys.argv[1])
job = client.submit(["true"], select="zone=nowhere")
half_read = job.watch()
next(half_read)
calls = []

def interrupt_once(_):
    calls.append(0)
    if len(calls) == 2:
        os.kill(os.getpid(), signal.SIGINT)

for callback in interrupt_once, lambda _: sys.exit(), lambda _: client.nodes():
    try:
        client.wait_many([job], on_progress=callback)
    except (KeyboardInterrupt, SystemExit, bidwire.ClusterError) as error:
        print(type(error).__name__, flush=True)
if os.fork() == 0:
    sys.exit()
os.wait()
print(job.cancel().changed)
"""


def test_a_client_outlives_ctrl_c_and_callbacks_and_need_not_be_closed(url):
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", "-c", ABANDONS, url]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (
        ["KeyboardInterrupt", "SystemExit", "ClusterError", "1"],
        "",
    )


def test_closing_a_client_ends_the_calls_of_other_threads(url):
    waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with Client(url) as client:
            job = client.submit(["true"], select="zone=nowhere")
            call = pool.submit(client.wait_many, [job], on_progress=lambda _: waiting.set())
            waiting.wait()
        with pytest.raises(ClusterError, match="closed"):
            call.result()
