"""Local inputs, results and mounts on a real node of root's, for the owner and for an invited client."""

import os
import pwd
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import bidwire
from bidwire_shared.model.job import Input, Mount
from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import Errands, errands  # noqa: F401
from tests.podman import IMAGE, podman  # noqa: F401

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="another user takes root")


@pytest.fixture(scope="module")
def data():
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    for name, mode in (".", 0o755), ("set", 0o755), ("results", 0o777), ("home", 0o755):
        (folder / name).mkdir(exist_ok=True)
        (folder / name).chmod(mode)
    for name, mode in ("set/a", 0o644), ("only-root", 0o600), ("home/key", 0o644):
        (folder / name).write_text(name)
        (folder / name).chmod(mode)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def owner(errands, data):  # noqa: F811
    flags = "--run-as=nobody", f"--allow-path={data}", f"--state-dir={data}/state"
    with mock.patch.dict(errands.cluster.env, HOME=str(data / "home")):
        agent = errands.cluster.add_node("a", *flags)
    yield errands
    until(lambda: not os.listdir(data / "state/staged"), "the tasks' folders to go")
    agent.stop()


@pytest.fixture(scope="module")
def ada(owner):
    token = owner.cluster.token("client", "ada").encode()
    with mock.patch.dict(os.environ, owner.cluster.env, BIDWIRE_TOKEN=token):
        client = bidwire.Client(patience_s=PATIENCE_S).__enter__()
    yield Errands(owner.cluster, client)
    client.close()


def declined(site, job, words):
    until(lambda: words in str(site.client.why(job.id)), f"a node to say {words}")
    job.cancel()


def test_an_input_that_only_root_can_read_is_not_delivered(owner, data):
    job = owner.submit("cat in", inputs=(Input(f"file://{data}/only-root", "in"),))
    assert "Permission denied" in owner.end(job).error
    assert job.stdout() == b""


def test_a_result_is_written_as_the_tasks_user_and_only_where_it_may(owner, data):
    fields = {"inputs": (Input(f"file://{data}/set", "in"),), "outputs": ("out",)}
    job = owner.submit("cp -r in out", publish=f"file://{data}/results", **fields)
    refused = owner.submit("echo ran", publish=f"file://{data}/set", **fields)
    assert owner.end(job).state == "succeeded"
    assert (data / f"results/{job.id}/0/1/out/a").read_text() == "set/a"
    assert {path.stat().st_uid for path in (data / "results" / job.id).rglob("*")} == {
        pwd.getpwnam("nobody").pw_uid
    }
    assert "nobody, may not write in" in owner.end(refused).error
    assert (refused.stdout(), os.listdir(data / "set")) == (b"", ["a"])


def test_an_invited_client_gets_the_data_but_not_the_agents_home_or_state(ada, data):
    job = ada.submit(
        "find in -type f; cp in/a out", inputs=(Input(f"file://{data}/set", "in"),), outputs=("out",)
    )
    assert (ada.end(job).state, ada.results(job)) == ("succeeded", {"0/out": "set/a"})
    script = f"mkdir made; echo 1 > made/a; ln -s {data}/home/key made/key"
    job = ada.submit(script, workdir=f"{data}/results", outputs=("made",))
    assert (ada.end(job).state, ada.results(job)) == ("succeeded", {"0/made/a": "1\n"})
    for fields in [
        {"inputs": (Input(f"file://{data}/home/key", "in"),)},
        {"outputs": ("out",), "publish": f"file://{data}/state"},
        {"workdir": f"{data}/home"},
    ]:
        declined(ada, ada.submit("true", **fields), "hidden from the tasks of invited clients")


def test_an_invited_clients_container_is_not_root_and_mounts_nothing_hidden(ada, data, podman):  # noqa: F811
    with mock.patch.dict(ada.cluster.env, podman.env, HOME=str(data / "home")):
        agent = ada.add_node("b", f"--allow-path={data}", engines=["container"])
    fields = {"engine": "container", "image": IMAGE}
    script = "cat /in/a; echo; id -u; grep -c 'NoNewPrivs:.1' /proc/self/status; touch /in/b || echo no"
    job = ada.submit(script, mounts=(Mount(f"{data}/set", "/in"),), **fields)
    assert ada.end(job).error is None
    assert job.stdout().decode().split() == ["set/a", str(pwd.getpwnam("nobody").pw_uid), "1", "no"]
    declined(ada, ada.submit("true", mounts=(Mount(str(data), "/in", True),), **fields), "is hidden from")
    ada.wait_until_tidy("b")
    agent.stop()
