"""A result holds what its task wrote: no old file, and nothing of a task that shares its folder."""

import os

import pytest

from bidwire_node.staging.output_locks import SHARED_CLAIMS
from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import errands, inline  # noqa: F401
from tests.e2e.scene import is_gone, lines, look
from tests.file_servers import write_files


@pytest.fixture(scope="module")
def site(errands):  # noqa: F811
    (errands.cluster.folder / "shared").mkdir()
    for name in "ab":
        errands.add_node(name, "--shared-path", errands.cluster.folder / "shared")
    errands.defaults = {"select": "name=a"}
    return errands


def holder(site, folder, output="out", **fields):
    """A running task that has written `out`, and ends once there is a file `go` beside its folder."""
    script = "echo first > out; echo $$ > ../pid; until [ -e ../go ]; do sleep 0.05; done"
    folder.mkdir(exist_ok=True)
    job = site.submit(script, outputs=(output,), workdir=str(folder), **fields)
    until(lambda: lines(folder.parent / "pid"), "the first task to start")
    return job


def waits_for(site, job, other):
    until(lambda: f"of job {other.id} also writes" in str(look(site.cluster, "status", job.id)), "its reason")


@pytest.mark.parametrize(
    ("node", "first_output", "workdir", "output"),
    [
        ("a", "out", "here", "out"),
        ("b", "out", "link", "out"),
        ("b", ".", ".", "here/out"),
        ("a", "out", ".", "here"),
    ],
)
def test_tasks_that_would_write_one_output_take_turns(site, tmp_path, node, first_output, workdir, output):
    (tmp_path / "link").symlink_to("here")
    first = holder(site, tmp_path / "here", first_output)
    fields = {"select": f"name={node}", "workdir": str(tmp_path / workdir)}
    second = site.submit(f"echo second > {tmp_path}/here/out", outputs=(output,), **fields)
    waits_for(site, second, first)
    until(lambda: f"declined {second.id[:8]}" in site.cluster.nodes[node].log, "no more bids for it")
    apart = site.submit("echo 1 > apart", outputs=("apart",), select=f"name={node}", workdir=str(tmp_path))
    assert site.end(apart).state == "succeeded"
    (tmp_path / "go").touch()
    assert [site.end(job).state for job in (first, second)] == ["succeeded"] * 2
    assert [list(site.results(job).values()) for job in (first, second)] == [["first\n"], ["second\n"]]
    assert os.listdir(tmp_path / "here") == ["out"]


def test_each_task_of_a_sweep_gets_its_own_files(site, tmp_path):
    script = "i=$BIDWIRE_TASK_INDEX; mkdir -p out; echo $i > out/last; echo $i > out/$i; sleep 0.05"
    job = site.submit(script, outputs=("out",), workdir=str(tmp_path), count=4, select="")
    assert job.wait(PATIENCE_S).state == "succeeded"
    assert site.results(job) == {f"{i}/out/{name}": f"{i}\n" for i in range(4) for name in (i, "last")}


def test_a_claim_outlasts_its_agent_and_shows_on_a_shared_path(site):
    shared = site.cluster.folder / "shared"
    first = holder(site, shared / "here")
    site.cluster.nodes["a"].kill()
    [claim] = (shared / SHARED_CLAIMS).iterdir()
    os.utime(claim, (0, 0))
    until(lambda: claim.stat().st_mtime, "the claim to be renewed")
    (shared / "go").touch()
    until(lambda: is_gone(int(lines(shared / "pid")[0])))
    second = site.submit("echo second > out", outputs=("out",), workdir=str(shared / "here"), select="name=b")
    waits_for(site, second, first)
    site.cluster.nodes["a"].start()
    assert [site.end(job).state for job in (first, second)] == ["succeeded"] * 2
    assert [site.results(job) for job in (first, second)] == [{"0/out": "first\n"}, {"0/out": "second\n"}]
    assert os.listdir(shared / SHARED_CLAIMS) == []


def test_a_node_that_was_away_too_long_does_not_publish_anothers_file(site, tmp_path):
    first = holder(site, tmp_path / "here")
    site.cluster.nodes["a"].kill()
    (tmp_path / "go").touch()
    [index] = site.state("a").glob("staged/*/private/claim-1")
    until(lambda: not (site.state("a") / "keeper/socket").exists(), "the keeper to exit")
    os.utime(index.read_text(), (0, 0))
    second = site.submit("echo second > out", outputs=("out",), workdir=f"{tmp_path}/here", select="name=b")
    assert (site.end(second).state, site.results(second)) == ("succeeded", {"0/out": "second\n"})
    site.cluster.nodes["a"].start()
    assert (site.end(first).state, site.end(first).result) == ("failed", None)


@pytest.mark.parametrize(
    ("script", "output", "published"),
    [
        ("true", "out/a", None),
        ("cat out/*", "out", None),
        ("printf old > out/a", "out/a", {"0/out/a": "old"}),
        ("cp -p out/a same; cp -p same out/a", "out/a", {"0/out/a": "old"}),
        ("printf new > out/c", "out", {"0/out/c": "new"}),
        ("ln -s b out/best", "out", {"0/out/b": "old"}),
    ],
)
def test_only_what_the_task_wrote_is_published(site, tmp_path, script, output, published):
    write_files(tmp_path, {"out/a": "old", "out/b": "old"})
    inputs = inline("out/a", b"old"), inline("out/b", b"old")
    for fields in {"workdir": str(tmp_path)}, {"inputs": inputs}:
        job = site.submit(script, outputs=(output,), **fields)
        end = site.end(job)
        if published:
            assert (end.state, site.results(job)) == ("succeeded", published)
        else:
            assert (end.state, end.result) == ("failed", None) and "did not write it" in end.error
    assert (tmp_path / "out/b").read_text() == "old"
