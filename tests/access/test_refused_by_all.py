"""A job that every node refuses is not said to wait for room."""

from tests.cluster import until
from tests.e2e.scene import look, start


def test_a_job_that_every_node_refuses_says_so(cluster, tmp_path):
    (opened := tmp_path / "opened").mkdir()
    (closed := tmp_path / "closed").write_text("")
    head = start(cluster, a=f"--cpu 1 --allow-path {opened}")
    job = head.cli("submit", "--input", closed, "--", "true").stdout.strip()
    until(lambda: "does not cover" in (look(head, "status", job)["reason"] or ""))
    assert look(head, "status", job)["reason"].startswith("no node will take it as it is: the node refused")


def test_run_fails_when_the_node_of_its_temporary_cluster_declines(cluster):
    said = cluster.cli("run", "--local", "--workdir", "/no/such/folder", "--", "true", code=1).stderr
    assert "no node will take it as it is" in said
    assert "/no/such/folder" in said
