"""Commands that stay attached while the cluster comes and goes."""

import json
import re
import signal

AFTER_THE_GATE = "echo before; for _ in $(seq 1200); do test -e gate && break; sleep 0.05; done; echo after"


def test_followers_outlast_the_requester_and_nats_and_repeat_nothing(cluster):
    cluster.start_requester()
    cluster.add_node("a")
    run = cluster.popen("run", "--name", "long", "--shell", AFTER_THE_GATE)
    assert run.stdout.readline() == "before\n"
    logs, bids = cluster.popen("logs", "long", "-f"), cluster.popen("bids", "-f", "--json")
    assert logs.stdout.readline() == "before\n"
    assert [json.loads(bids.stdout.readline())["event"] for _ in range(3)] == ["asked", "bid", "awarded"]

    cluster.requester.kill()
    cluster.nats.kill()
    (cluster.work / "gate").touch()
    assert "waiting for it to return" in logs.stderr.readline()
    cluster.nats.start()
    assert "has no requester" in cluster.cli("jobs", code=125).stderr
    cluster.requester.start()

    assert (run.stdout.read(), run.wait()) == ("after\n", 0)
    assert run.stderr.read().count("waiting for it to return") == 1
    assert (logs.stdout.read(), logs.wait()) == ("after\n", 0)
    later = cluster.submit("--", "true")
    assert next(e for e in map(json.loads, bids.stdout) if e["event"] != "gap")["job"] == later
    bids.send_signal(signal.SIGINT)
    assert bids.wait() == 130


def test_with_no_cluster_run_uses_a_temporary_one_and_leaves_nothing(cluster):
    result = cluster.cli("run", "--", "echo", "hello")
    assert (result.stdout, "temporary" in result.stderr) == ("hello\n", True)
    assert cluster.processes() == []


def test_a_job_that_a_temporary_cluster_cannot_take_fails(cluster):
    assert "cannot run the job" in cluster.cli("run", "--local", "--cpu", "9999", "--", "true", code=1).stderr
    assert cluster.processes() == []


def test_a_hang_up_ends_a_temporary_cluster(cluster):
    run = cluster.popen("run", "--shell", AFTER_THE_GATE)
    assert run.stdout.readline() == "before\n"
    run.send_signal(signal.SIGHUP)
    assert (run.wait(), cluster.processes()) == (129, [])


def test_outputs_outlive_a_temporary_cluster_even_if_a_task_failed(cluster):
    (cluster.work / "results").mkdir()
    (cluster.work / "results" / "0").write_text("the user's own")
    (cluster.work / "seed").write_text("sown ")
    script = "cat seed > out; echo {{n}} >> out; test {{n}} = 1"
    flags = ["--upload", "seed", "--matrix", "n=1,2", "--output", "out"]
    said = cluster.cli("run", *flags, "--shell", script, code=1).stderr
    folder = cluster.work / re.search(r"the outputs are in (\S+),", said)[1]
    assert [(folder / index / "out").read_text() for index in "01"] == ["sown 1\n", "sown 2\n"]
    assert cluster.processes() == []
