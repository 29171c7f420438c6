import os
import signal
import tempfile

import anyio
import pytest

from bidwire import AsyncClient
from bidwire.local.temporary.cluster import temporary_cluster
from tests.cluster import processes_under, until


def left_behind(cluster):
    return cluster.processes() + list(cluster.tmp.iterdir())


def test_a_run_with_nothing_configured_prints_only_its_output_and_leaves_nothing(cluster):
    ran = cluster.cli("run", "--", "echo", "hello")
    assert ran.stdout == "hello\n"
    assert all(line.startswith("bidwire: ") for line in ran.stderr.splitlines())
    assert left_behind(cluster) == []
    assert not cluster.home.exists()


def test_work_that_could_not_be_published_outlives_the_cluster(cluster):
    script = f"echo work > out; touch {cluster.work}/results"  # A file where their folder should be.
    flags = ["--upload=.", "--output=out", "--publish=./results"]
    ran = cluster.cli("run", *flags, "--", "sh", "-c", script, code=1)
    (kept,) = left_behind(cluster)
    assert f"now in {kept}\n" in ran.stderr
    assert [path.read_text() for path in kept.rglob("out")] == ["work\n"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_or_killed_run_leaves_nothing(cluster, number):
    run = cluster.popen("run", "--", "sh", "-c", "sleep 100 & echo started; sleep 100")
    assert run.stdout.readline() == "started\n"
    os.killpg(run.pid, number)
    run.wait()
    until(lambda: not left_behind(cluster))


def test_a_run_killed_while_its_cluster_starts_leaves_nothing(cluster):
    run = cluster.popen("run", "--", "sleep", "100")
    until(lambda: list(cluster.tmp.glob("*/nats/server.log")))
    run.kill()
    until(lambda: not left_behind(cluster))


def test_a_server_that_cannot_start_is_one_clear_error(cluster):
    broken = cluster.work / "nats-server"
    broken.write_text("#!/bin/sh\necho out of order\nexit 1\n")
    broken.chmod(0o755)
    ran = cluster.cli("run", "--", "true", env={"BIDWIRE_NATS_SERVER": str(broken)}, code=125)
    assert ran.stderr.endswith("did not start: out of order\n")
    assert left_behind(cluster) == []


@pytest.mark.anyio
async def test_the_callers_error_comes_out_as_it_was_after_the_clean_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(BrokenPipeError):
        async with (
            temporary_cluster([{"name": "a"}, {"name": "b"}]) as address,
            AsyncClient(address) as client,
        ):
            assert [node.name for node in await client.nodes()] == ["a", "b"]
            raise BrokenPipeError
    assert processes_under(tmp_path) + list(tmp_path.iterdir()) == []


@pytest.mark.anyio
async def test_a_cancelled_caller_can_still_reach_the_cluster_on_its_way_out():
    with anyio.CancelScope() as scope:
        async with temporary_cluster() as address, AsyncClient(address) as client:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                job = await client.submit(["true"])
                assert (await job.wait()).state == "succeeded"
