"""Workers that have other packages than their client, or lose what they run on."""

import contextlib
import importlib.util
import os
import sys

import pytest

import bidwire
from tests.bidwire.executor.calls import held
from tests.bidwire.executor.gates import entered
from tests.cluster import PATIENCE_S, until
from tests.package_index import PackageIndex, wheel, write_files
from tests.podman import IMAGE, podman  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_worker_has_its_requirements_and_needs_neither_bidwire_nor_cloudpickle(site, executor, tmp_path):
    def look():
        import alpha

        return alpha.VERSION, importlib.util.find_spec("bidwire"), sys.modules["cloudpickle"].__spec__.origin

    with contextlib.closing(PackageIndex()) as index:
        index.add(wheel("alpha"))
        write_files(tmp_path, {"requirements.txt": f"--index-url {index.url_with_login}\nalpha\n"})
        pool = executor(requirements=str(tmp_path / "requirements.txt"), upload=str(tmp_path))
        assert pool.submit(look).result(PATIENCE_S) == ("1.0", None, None)


def test_a_worker_runs_in_a_container_that_has_only_python(podman, site, executor):  # noqa: F811
    site.cluster.env |= podman.env
    site.add_node("containers", f"--allow-path={sys.base_prefix}", "--allow-path=/usr", engines=["container"])
    with pytest.raises(bidwire.BrokenExecutorError, match=r"has no Python.*use an image"):
        executor(image=IMAGE).submit(int).result(PATIENCE_S)
    mounts = [
        f"{sys.base_prefix}:/python:ro",
        "/usr/lib:/lib:ro",
        "/usr/lib:/usr/lib:ro",
        "/usr/lib64:/lib64:ro",
    ]
    pool = executor(
        image=IMAGE, mounts=mounts, env={"PATH": "/python/bin:/bin", "LD_LIBRARY_PATH": "/python/lib"}
    )
    data = bytes(3_000_000)
    assert pool.submit(lambda given: (sys.prefix, given), data).result(PATIENCE_S) == ("/python", data)
    pool.shutdown()
    until(lambda: not podman.containers(), "the container to go")


def test_a_preempted_call_runs_again(site, executor, gate, caplog):
    call = executor(gpu=1, preemptible=True).submit(held, gate, "done")
    entered(gate)
    assert site.client.submit(["true"], gpu=1, priority=1).wait(PATIENCE_S).state == "succeeded"
    entered(gate, 2)
    gate.touch()
    assert call.result(PATIENCE_S) == "done"
    assert "was preempted" in caplog.text


def test_a_call_outlasts_a_restart_of_the_requester_and_runs_again_after_one_of_the_agent(
    site, executor, gate
):
    pool = executor()
    pid = pool.submit(os.getpid).result(PATIENCE_S)
    site.cluster.requester.restart()
    assert pool.submit(os.getpid).result(PATIENCE_S) == pid
    call = pool.submit(held, gate, "done")
    entered(gate)
    site.cluster.nodes["a"].restart()
    entered(gate, 2)
    gate.touch()
    assert call.result(PATIENCE_S) == "done"


def test_a_call_moves_from_a_lost_node(site, executor, gate):
    first = site.add_node("first", "--label=spare=yes")
    call = executor(select="spare=yes").submit(lambda: (held(gate), os.environ["BIDWIRE_NODE"]))
    entered(gate)
    site.add_node("second", "--label=spare=yes")
    first.kill()
    entered(gate, 2)
    gate.touch()
    assert call.result(PATIENCE_S) == (None, "second")
