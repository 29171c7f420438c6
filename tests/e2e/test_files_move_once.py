"""Through the CLI: only what changed is sent, kept and fetched, and the last release's nodes keep working."""

import os
import random

import pytest

from tests.cluster import find
from tests.e2e.scene import attempts, finish, start
from tests.file_servers import write_files
from tests.last_release import old_code

MIB = 2**20
DATA = random.Random(0).randbytes(3 * MIB)


def test_an_edit_beside_large_data_moves_only_the_edit(cluster):
    start(cluster, a="")
    project = write_files(cluster.work / "project", {"data": DATA, "code": "one"})
    script = f"cd project; cat code; cmp data {project}/data && cp data ../out && echo spoilt >> data"

    def run(name):
        return cluster.cli(
            "run", "--name", name, "--upload=project", "--output=out", "--shell", script
        ).stdout

    def cached():
        return {
            path.stat().st_ino
            for path in find(cluster.home, "cache-1/*/content")
            if path.stat().st_size > MIB
        }

    assert run("first") == "one"
    before = cached()
    (project / "code").write_text("two")
    assert run("second") == "two"
    assert cached() == before and len(before) == 1
    assert cluster.json("storage")["used_bytes"] // MIB == 3

    # As after a power cut, which may leave a file its size and not its content.
    cluster.nodes["a"].stop()
    for path in find(cluster.home, "cache-1/*/content"):
        path.write_bytes(bytes(path.stat().st_size))
    cluster.nodes["a"].start()
    assert run("third") == "two"

    cluster.requester.restart()
    cluster.cli("rm", "--force", "first", "third")
    cluster.cli("get", "second", "-o", "got")
    assert (cluster.work / "got/0/out").read_bytes() == DATA
    cluster.cli("rm", "second")
    assert cluster.json("storage")["used_bytes"] == 0


@pytest.mark.timeout(180)
@pytest.mark.slow
def test_a_node_of_the_last_release_delivers_its_result_and_gets_no_upload_in_parts(cluster):
    cluster.start_requester()
    today, cluster.env = cluster.env, cluster.env | old_code(cluster.folder / "old")
    token = cluster.token("node", "old").encode()
    with open(os.devnull, "w") as quiet:
        cluster.popen("node", "--name=old", env={"BIDWIRE_TOKEN": token}, stdout=quiet, stderr=quiet)
    cluster.env = today
    write_files(cluster.work, {"data": DATA, "small": "small"})
    waiting = cluster.submit("--upload=data", "true")
    job = cluster.submit("--upload=small", "--output=out", "--shell", f"cat small {cluster.work}/data > out")
    assert finish(cluster, job) == [("old", "succeeded")]
    cluster.cli("get", job)
    assert (cluster.work / "results/0/out").read_bytes() == b"small" + DATA
    assert attempts(cluster, waiting) == []
