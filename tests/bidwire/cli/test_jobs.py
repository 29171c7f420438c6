"""The commands that run and inspect jobs, on one real cluster."""

import json
import re
import signal
import subprocess

import pytest

from tests.cluster import BIDWIRE

NOWHERE = ("--select", "zone=nowhere")
# Says that it has started, and ends when the file `$0` appears or after a minute.
GATED = 'echo started; for _ in $(seq 1200); do test -e "$0" && exit; sleep 0.05; done'


@pytest.fixture(scope="module")
def live(module_cluster):
    module_cluster.start_requester()
    module_cluster.add_node("a", "--cpu", "4", "--gpus", "2xT4:16GiB", "--label", "zone=eu")
    return module_cluster


def test_run_passes_on_bytes_streams_and_exit_code(live):
    data = bytes(range(256)) * 10_000
    (live.work / "data").write_bytes(data)
    result = live.cli("run", "--", "sh", "-c", "cat data; echo oops >&2; exit 7", code=7, text=False)
    assert result.stdout == data
    assert b"oops\n" in result.stderr
    assert b"runs on a" in result.stderr


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["--", "no-such-program"], 127, "no-such-program"),
        (["--timeout", "100ms", "--", "sleep", "60"], 124, "failed on a"),
        (["--shell", "kill -9 $$"], 137, "failed on a"),
        (["--count", "2", "--shell", "exit $((BIDWIRE_TASK_INDEX * 5))"], 1, "task 1 failed on a"),
        (["--retries", "1", "--shell", "test $BIDWIRE_ATTEMPT = 2"], 0, "attempt 1 failed on a"),
    ],
)
def test_run_says_how_the_job_ended(live, args, code, said):
    assert said in live.cli("run", *args, code=code).stderr


def test_run_says_where_each_attempt_runs_before_its_output(live):
    script = "echo output >&2; test $BIDWIRE_ATTEMPT = 2"
    said = live.cli("run", "--retries", "1", "--shell", script).stderr
    assert said.index("runs on a\n") < said.index("output")
    assert said.index("runs on a (attempt 2)") < said.rindex("output")
    assert said.count("attempt 1 failed") == 1


def test_run_keeps_the_lines_of_several_tasks_whole(live):
    printed = live.cli("run", "--count", "4", "--shell", "seq -f $BIDWIRE_TASK_INDEX:%g 20000").stdout
    assert sorted(printed.splitlines()) == sorted(f"{i}:{n}" for i in range(4) for n in range(1, 20_001))


def test_run_works_with_its_standard_streams_closed(live):
    command = f"{BIDWIRE} run --count 2 --shell 'echo out; echo err >&2' <&- >&- 2>&-"
    assert subprocess.run(command, shell=True, env=live.env, cwd=live.work, check=False).returncode == 0


def test_run_imports_nothing_heavy(live):
    report = live.cli("run", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in report.splitlines()}
    assert "nats" in imported
    assert not imported & {
        "anyio",
        "rich",
        "structlog",
        "numpy",
        "yaml",
        "psutil",
        "bidwire_requester",
        "bidwire_node",
    }


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_job_and_waits_for_its_last_words(live, number):
    script = f"trap 'echo bye; exit 0' TERM; {GATED}"
    run = live.popen("run", "--name", number.name, "--", "sh", "-c", script, "never")
    assert run.stdout.readline() == "started\n"
    run.send_signal(number)
    assert (run.stdout.read(), run.wait()) == ("bye\n", 1)
    assert live.json("status", number.name)["state"] == "cancelled"


def test_a_hang_up_leaves_the_job_running(live):
    run = live.popen("run", "--name", "hung-up", "--", "sh", "-c", GATED, "hung-up")
    assert run.stdout.readline() == "started\n"
    run.send_signal(signal.SIGHUP)
    assert run.wait() == 129
    (live.work / "hung-up").touch()
    live.cli("wait", "hung-up")


def test_a_job_that_fits_nowhere_says_so_and_stays_queued(live):
    run = live.popen("run", "--name", "misfit", *NOWHERE, "--", "true")
    assert "zone" in run.stderr.readline()
    assert live.json("wait", "misfit", "--timeout", "0", code=124)["error"]["code"] == "timeout"
    assert "is queued" in live.cli("logs", "misfit").stderr
    verdict = live.json("why", "misfit")["nodes"][0]
    assert (verdict["node"], verdict["ranks"]["labels"]) == ("a", -1)
    assert re.search(r"NODE +TOTAL +labels +REASON", live.cli("why", "misfit").stdout)
    assert verdict["rank_reasons"]["labels"] in live.cli("why", "misfit", "--node", "a").stdout
    live.cli("cancel", "misfit")
    assert run.wait() == 1


def test_tasks_are_inspected_and_retried_by_index(live):
    script = "echo $BIDWIRE_TASK_INDEX/$BIDWIRE_ATTEMPT; test $BIDWIRE_ATTEMPT = 2"
    job = live.json("submit", "--count", "3", "--shell", script)["id"]
    assert "3 failed" in live.cli("wait", job, code=1).stdout
    assert "2 tasks" in live.cli("retry", job, "--task", "1-2").stdout
    live.cli("wait", job, "--task", "1", "--task", "2")
    status = live.json("status", job[:8], "--task", "0,2")
    assert status["counts"] == {"queued": 0, "running": 0, "succeeded": 2, "failed": 1, "cancelled": 0}
    assert [[a["exit_code"] for a in task["attempts"]] for task in status["tasks"]] == [[1], [1, 0]]
    assert "1 failed" in live.cli("status", job).stdout
    assert live.cli("logs", job, "--task", "2").stdout == "2/1\n2/2\n"
    line = json.loads(live.cli("logs", job, "--task", "0", "--json").stdout)
    assert line == {"index": 0, "attempt": 1, "stream": "stdout", "text": "0/1\n"}


def test_a_mistyped_name_cancels_nothing(live):
    job = live.submit(*NOWHERE, "--count", "1001", "--", "true")
    assert "typo" in live.cli("cancel", job, "typo", code=2).stderr
    assert "first 1,000 of 1,001" in live.cli("status", job).stderr
    assert [change["changed"] for change in live.json("cancel", job)] == [1001]


def test_many_jobs_are_cancelled_once_each_or_not_at_all(live):
    long, short = (live.submit(*NOWHERE, "--count", count, "--", "true") for count in "31")
    assert "no task 2" in live.cli("cancel", long, short, "--task", "2", code=2).stderr
    changes = live.json("cancel", long, short, long[:10])
    assert [(change["job"]["id"], change["changed"]) for change in changes] == [(long, 3), (short, 1)]


def test_jobs_lists_the_newest_and_says_when_there_are_more(live):
    older, newer = (live.submit(*NOWHERE, "--", "true") for _ in range(2))
    listed = live.cli("jobs", "--limit", "1")
    assert (newer in listed.stdout, older in listed.stdout, "--all" in listed.stderr) == (True, False, True)
    assert listed.stdout.split()[-1] == "true"
    live.cli("cancel", newer)
    assert live.json("jobs", "--all", "--state", "queued")[0]["id"] == older


def test_nodes_and_bids_show_a_shared_gpu(live):
    job = live.submit("--gpu", "0.5", "--", "sh", "-c", GATED, "shared")
    shown = live.until(lambda: "50%" in (text := live.cli("nodes").stdout) and text)
    assert "T4 [50% 0%]" in shown or "T4 [0% 50%]" in shown
    assert "IDLE GPUS" in shown
    (live.work / "shared").touch()
    live.cli("wait", job)
    assert re.search(r" GPU-[0-9a-f]{8} \(50%\)", live.cli("status", job).stdout)
    events = [json.loads(line) for line in live.cli("bids", "--job", job, "--json").stdout.splitlines()]
    assert [event["event"] for event in events] == ["asked", "bid", "awarded"]
    assert len(live.cli("bids", "--job", job, "--last", "2").stdout.splitlines()) == 2


def test_run_says_why_it_waits_until_a_drained_node_is_resumed(live):
    assert "a is draining" in live.cli("drain", "a").stdout
    run = live.popen("run", "--", "echo", "at last")
    said = run.stderr.readline()
    assert live.json("resume", "a")["state"] == "ready"
    assert "drain" in said
    assert (run.stdout.read(), run.wait()) == ("at last\n", 0)
