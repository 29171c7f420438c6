"""Where jobs go in a cluster of `up` and three more nodes, and how it shows why."""

import json

import pytest

from tests.e2e.scene import attempts, finish, look

HOOK = """
case $(cat) in
*unwelcome*) echo '{"decline": "not on my machine"}';;
*dear*) echo '{"surcharge": 1000000}';;
esac
"""
RANKERS = {
    *("labels", "max_usage", "min_version", "engines", "storages", "publishers", "verifiers"),
    *("volumes", "confinement", "previous_executions", "random"),
}


@pytest.fixture(scope="module")
def live(module_cluster):
    cluster = module_cluster
    cluster.cli("up", "--detach", "--port", 0, "--name", "home", "--cpu", 8, "--gpus", "none")
    flags = {
        "a": ["--label", "zone=eu", "--label", "disk=ssd", "--label", "rack=3", "--max-job-cpu", 2],
        "b": ["--label", "zone=eu", "--label", "rack=12", "--max-job-memory", "1GiB"],
        "c": ["--label", "zone=us", "--bid-hook", HOOK],
    }
    for name, own in flags.items():
        with (cluster.folder / f"{name}.log").open("w") as log:
            common = ["--cpu", 8, "--memory", "8GiB", "--gpus", "none"]
            cluster.popen("node", "--name", name, *common, *own, stdout=log, stderr=log)
    cluster.until(lambda: sum(node["connected"] for node in look(cluster, "nodes")) == 4, "four nodes")
    return cluster


@pytest.fixture(scope="module", autouse=True)
def retried_job(live):
    """Submitted first, so that its backoffs pass while the other tests run."""
    return live.submit("--retries", 5, "--select", "name=home", "--", "sh", "-c", "exit $BIDWIRE_ATTEMPT")


def ran_on(cluster, *flags):
    return set(cluster.cli("run", "--count", 4, *flags, "--", "printenv", "BIDWIRE_NODE").stdout.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--select", "zone in (eu, asia), !disk"], "b"),
        (["--select", "zone notin (eu, us)"], "home"),
        (["--select", "rack<10"], "a"),
        (["--select", "favour_disk=ssd"], "a"),
        (["--select", "zone=us, favour_disk=ssd"], "c"),
        (["--select", "zone=eu, favour_disk=ssd", "--cpu", 3], "b"),
        (["--select", "zone=eu, favour_name=b", "--memory", "2GiB"], "a"),
        (["--select", "name=b", "--min-version", "0.1.0-rc.1"], "b"),
    ],
)
def test_selectors_and_maximums_steer_a_job(live, flags, expected):
    assert ran_on(live, *flags) == {expected}


def test_a_job_for_a_newer_version_stays_queued_and_says_why(live):
    submitted = live.cli("submit", "--min-version", "99.0.0", "--", "true")
    assert "99.0.0" in submitted.stderr
    why = live.json("why", submitted.stdout.strip())
    assert why["state"] == "queued"
    assert [(node["total"], node["ranks"]["min_version"]) for node in why["nodes"]] == [(-1, -1)] * 4


def test_why_shows_each_rankers_verdict(live):
    job = live.submit("--select", "zone=eu, favour_disk=ssd", "--cpu", 3, "--memory", "2GiB", "--", "true")
    verdicts = {node["node"]: node for node in live.json("why", job)["nodes"]}
    assert all(set(verdict["ranks"]) == RANKERS for verdict in verdicts.values())
    ranks = {name: (v["ranks"]["labels"], v["ranks"]["max_usage"]) for name, v in verdicts.items()}
    assert [ranks[name] for name in "abc"] == [(20, -1), (10, -1), (-1, 10)]
    shown = live.cli("why", job).stdout
    assert "CPU" in verdicts["a"]["reason"] and "memory" in verdicts["b"]["reason"]
    assert "zone=eu" in verdicts["c"]["reason"] and "zone=eu" in shown


def test_a_failed_task_is_retried_on_another_node_even_if_the_first_is_favoured(live):
    flags = ["--retries", 1, "--select", "zone=eu, favour_name=a"]
    job = live.submit(*flags, "--", "sh", "-c", "test $BIDWIRE_ATTEMPT = 2")
    assert finish(live, job) == [("a", "failed"), ("b", "succeeded")]


def test_bids_follows_an_auction_in_which_a_hook_declines(live):
    live.cli("run", "--", "true")
    follower = live.popen("bids", "-f", "--json", "--last", 1)
    follower.stdout.readline()
    job = live.submit("--name", "unwelcome", "--select", "name in (b, c), favour_name=c", "--", "true")
    seen = {}
    while ("awarded", "b") not in seen:
        event = json.loads(follower.stdout.readline())
        if event["job"] == job:
            seen[event["event"], event["node"]] = event
    follower.terminate()
    assert {("asked", "b"), ("asked", "c"), ("bid", "b"), ("declined", "c")} <= set(seen)
    assert "not on my machine" in seen["declined", "c"]["reason"]
    assert finish(live, job) == [("b", "succeeded")]


def test_a_surcharge_loses_an_auction_but_not_one_without_rivals(live):
    assert ran_on(live, "--name", "dear", "--select", "name in (b, c)") == {"b"}
    job = live.submit("--name", "dear", "--select", "name=c", "--", "true")
    assert finish(live, job) == [("c", "succeeded")]
    live.until(lambda: "awarded" in live.cli("bids", "--job", job).stdout, "the bids to be stored")
    events = map(json.loads, live.cli("bids", "--json", "--job", job).stdout.splitlines())
    assert next(event["price"] for event in events if event["event"] == "bid") >= 1_000_000


def test_five_retries_are_all_spent_on_a_single_node(live, retried_job):
    assert finish(live, retried_job) == [("home", "failed")] * 6
    assert [attempt["exit_code"] for attempt in attempts(live, retried_job)] == [1, 2, 3, 4, 5, 6]
