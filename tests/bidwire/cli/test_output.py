"""The command group and what it prints, without a cluster."""

import json
import os
import re
import socket
import sys
from datetime import UTC, datetime, timedelta

import click
import pytest
from click.testing import CliRunner

from bidwire import AttemptView, LogPiece, Origin, TaskView, __version__
from bidwire.cli import COMMANDS, cli
from bidwire.cli.commands.nodes import print_nodes
from bidwire.cli.commands.pools import print_pools
from bidwire.cli.commands.usage import print_usage
from bidwire.cli.commands.why import print_explanation
from bidwire.cli.display.job_messages import JobReporter
from bidwire.cli.display.output import print_table
from bidwire.cli.display.task_output import TaskPrinter, WholeLines
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.auction_views import Explanation, NodeVerdict, VerdictGroup
from bidwire_shared.protocol.node_views import (
    Amounts,
    AutoscaleView,
    InstanceView,
    NodeView,
    PoolView,
    UsageView,
)
from bidwire_shared.protocol.views import JobStatus


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_in_its_help(name):
    assert f"bidwire {name}" in cli.get_command(click.Context(cli), name).help


def test_help_lists_the_commands_without_importing_them(cluster):
    result = cluster.cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(f"  {name} " in result.stdout for name in COMMANDS)
    assert " nats" not in result.stderr
    assert cluster.cli("--version").stdout == f"bidwire {__version__}\n"


@pytest.mark.parametrize("name", ["", "run", "submit", "shell", "rerun", "retry", "up", "node"])
def test_brief_help_explains_five_and_names_the_rest(name):
    brief, full = (CliRunner().invoke(cli, [*name.split(), flag]).output for flag in ("-h", "--help"))
    first, rest = brief.split("Start with these:\n")[1].split("\n\n", 1)
    assert len(re.findall(r"^  \S", first, re.M)) == 5
    explained = re.findall(r"^  (?:-\w, )?([a-z0-9-]+)", full.split(first)[1], re.M)
    assert len(explained) > 10
    assert set(explained) <= set(rest.split())
    # A new flag needs a place in a group.
    others = re.findall(r"--[a-z-]+", rest.partition("Other flags")[2])
    assert set(others) <= {"--help", "--json", "--dry-run", "--log-format", "--task"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["stauts"], "'status'"),
        (["squeue"], "'jobs'"),
        (["invite", "ada"], "`invite client NAME` for a person"),
        (["run"], "no command"),
        (["run", "--memory", "8", "--", "true"], "no unit"),
        (["run", "--local", "--url", "nats://127.0.0.1:1", "--", "true"], "--local and --url"),
        (["submit", "--cuont", "2", "--", "true"], "--count"),
        (["submit", "--time", "1h", "--", "true"], "Did you mean '--timeout'?"),
        (["run", "--label", "zone=eu", "--", "true"], "Did you mean '--select'?"),
        (["run", "--detach", "--", "true"], "`bidwire submit`"),
        (["wait", "x", "--timeout", "soon"], "--timeout"),
        (["usage", "--since", "1/3/2026"], "2026-03-01"),
        (["logs", "x", "--attempt", "0"], "'accepted'"),
        (["scale", "web", "-1"], "not a change such as -1"),
        (["scale", "web", "+2"], "not a change such as +2"),
        (["--url", "nats://127.0.0.1:1", "jobs"], "Flags go after the command"),
        (["cancel", ""], "cannot name a job"),
        (["cancel", "x", "--task", "9-1"], "backwards"),
        (["drain", "\udcff"], "cannot name a node"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(cluster, args, cause):
    result = cluster.cli(*args, code=2, env={"BIDWIRE_URL": "nats://127.0.0.1:1"})
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert cause in result.stderr


def test_errors_are_json_when_json_was_asked_for(cluster):
    assert cluster.json("jobs", "--limit", "0", code=2)["error"]["code"] == "usage"
    assert cluster.json("jobs", code=125)["error"]["code"] == "no_cluster"
    assert cluster.cli("run", "--no-local", "--", "tool", "--json", code=125).stdout == ""
    assert cluster.cli("submit", "--name", "x", "tool", "--json", code=125).stdout == ""
    assert cluster.json("submit", "--name", "x", "tool", code=125)["error"]["code"] == "no_cluster"
    assert cluster.json("submit", "--nmae", "x", "tool", code=2)["error"]["code"] == "usage"


def test_an_unreachable_cluster_is_named_and_is_no_reason_to_run_locally(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"nats://127.0.0.1:{unused.getsockname()[1]}"
        assert url in cluster.cli("run", "--url", url, "--", "touch", "ran", code=125).stderr
    assert not (cluster.work / "ran").exists()


def test_a_dry_run_needs_no_cluster_and_prints_a_job_file(cluster):
    printed = cluster.cli("submit", "--dry-run", "--memory", "8G", "--", "echo", "é\x1b\x9b\u202e").stdout
    assert printed.replace("\n", "").isprintable()
    (cluster.work / "job.json").write_text(printed)
    assert cluster.json("submit", "--dry-run", "-f", "job.json") == json.loads(printed)


def test_a_closed_pipe_ends_a_command_quietly(cluster):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert cluster.cli("submit", "--dry-run", "--", "true", stdout=closed, code=141).stderr == ""


def test_a_table_keeps_users_text_as_text_on_one_aligned_line(capfd):
    print_table(["NAME", "N"], [["a\x1b[2J\nb", 0], ["日本", None]])
    assert capfd.readouterr().out.splitlines() == ["NAME         N", r"a\x1b[2J\nb  0", "日本         -"]


@pytest.mark.parametrize(
    ("terminal", "expected"), [(False, "x\nab\nc\ny"), (True, "[1] x\n[0] ab\n[0] c\n[1] y")]
)
def test_lines_of_several_tasks_stay_whole_and_are_labelled_on_a_terminal(
    capfd, monkeypatch, terminal, expected
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    printer = TaskPrinter(several=True)
    for index, data in [(0, b"a"), (1, b"x\n"), (0, b"b\nc"), (1, b"y")]:
        printer.print(LogPiece(index, 1, "stdout", data))
    printer.finish()
    assert capfd.readouterr().out == expected


def test_an_endless_line_is_not_held_for_ever():
    lines = WholeLines()
    passed = [piece for _ in range(3) for piece in lines.add(LogPiece(0, 1, "stdout", b"x" * 600_000))]
    assert [len(piece.data) for piece in passed + lines.rest()] == [1_200_000, 600_000]


def test_a_wait_is_explained_after_a_moment_and_again_only_for_a_new_reason():
    def waiting(reason):
        now = datetime.now(UTC)
        return JobStatus(
            "j",
            "",
            "me",
            "queued",
            {"running": 0},
            now,
            None,
            1,
            "batch",
            reason=reason,
            spec=JobSpec(),
            tasks=[],
        )

    reporter = JobReporter()
    moments = [
        ("3 jobs are ahead", 0),
        ("3 jobs are ahead", 1),
        ("2 jobs are ahead", 2),
        ("a is draining", 3),
    ]
    assert [reporter.new_messages(waiting(reason), at) for reason, at in moments] == [
        [],
        ["job j is queued: 3 jobs are ahead"],
        [],
        ["job j is queued: a is draining"],
    ]


@pytest.mark.parametrize(
    ("state", "age_s", "is_said"),
    [("succeeded", 1, False), ("running", 1, False), ("failed", 1, True), ("running", 600, True)],
)
def test_a_fresh_folder_is_mentioned_only_for_a_task_that_fails_or_lasts(state, age_s, is_said):
    now = datetime.now(UTC)
    times = now - timedelta(seconds=age_s), None if state == "running" else now
    tasks = [TaskView(0, state, [AttemptView(1, "far", state, None, None, [], *times, fresh_folder=True)])]
    summary = "j", "", "me", state, {"running": 0}, now, None, 1, "batch"
    status = JobStatus(*summary, reason=None, spec=JobSpec(origin=Origin("m", "/here", "")), tasks=tasks)
    assert (
        any("far does not share /here" in line for line in JobReporter().new_messages(status, 0)) == is_said
    )


def test_why_groups_a_large_cluster_by_reason(capfd):
    verdicts = [NodeVerdict(f"n{i}", -1, "no zone", {"labels": -1}, {}) for i in range(500)]
    groups = [VerdictGroup("no zone", 500, ["n0", "n1"])]
    print_explanation(Explanation("j", "queued", "none fits", 2, verdicts, groups, []), in_detail=False)
    printed = capfd.readouterr().out
    assert "500    no zone  n0, n1" in printed
    assert "2 waiting jobs ahead" in printed
    assert "n2" not in printed


def test_pools_shows_each_instance_the_last_decision_and_the_providers_error(capfd):
    then, room = datetime.now(UTC) - timedelta(hours=2), Amounts(8000, 2**35, 0, 1000)
    instances = [InstanceView("i-0abc", "gpu-1", "starting", then)]
    scaling = AutoscaleView("ec2", 0, 8, instances, "launch 1: 3 tasks wait", then, "no\ncapacity")
    print_pools([PoolView("gpu", 1, room, room, 400, 1000, scaling)])
    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    assert lines[1] == "gpu 1 8/8 32GiB/32GiB 1/1 400 1000"
    assert lines[5:] == [
        "size 1 instance (min 0, max 8)",
        "decision launch 1: 3 tasks wait (2h ago)",
        r"error no\ncapacity",
        "NODE STATE AGE INSTANCE",
        "gpu-1 starting 2h i-0abc",
    ]


def test_a_node_that_is_not_connected_is_not_shown_as_ready(capfd):
    room = Amounts(1000, 0, 0, 0)
    nodes = [("ready", True), ("ready", False), ("lost", False)]
    print_nodes([NodeView("id", "a", *node, "default", "1", {}, room, room, 0, [], 0, {}) for node in nodes])
    assert [row.split()[1] for row in capfd.readouterr().out.splitlines()[1:]] == ["ready", "silent", "lost"]


def test_usage_adds_up_its_rows(capfd):
    day = datetime(2026, 3, 1, tzinfo=UTC)
    print_usage([UsageView(pool, day, day + timedelta(1), 1.5, 12, 0.25) for pool in ("eu", "us")])
    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    assert lines[2] == "us 2026-03-01 00:00 2026-03-02 00:00 1.500 12.000 0.250"
    assert lines[3] == "(total) - - 3.000 24.000 0.500"
