"""squeue: lists the jobs that wait or run."""

import os
import re
import time
from datetime import UTC, datetime

from bidwire.cli.slurm.columns import Column, lines, long_format, short_format
from bidwire.cli.slurm.fields import FIELDS
from bidwire.cli.slurm.rows import UNFINISHED, Row, listed_rows, named_rows, states_named
from bidwire.cli.slurm.session import listed, owners, show, with_client
from bidwire.client.async_client import AsyncClient
from bidwire.slurm.runtime.arguments import Grammar, Option, by_name
from bidwire.slurm.runtime.lists import hosts_in
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.protocol.views import JobSummary

USAGE = "squeue [OPTIONS]"
GRAMMAR = Grammar("""
    -A,account= -a,all -r,array -M,clusters= -o,format= -O,Format= -j,jobs= local -l,long me -n,name=
    noconvert -h,noheader -w,nodelist= -p,partition= -S,sort= -t,states= -u,user= users=
""")
# For so long after its end, `--states` still shows a job.
MIN_JOB_AGE_S = 3600
_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_ACTIVE = {"PENDING", "RUNNING", "COMPLETING"}


def _column(letter: str, names: str, title: str, field: str, empty: str = "") -> Column[Row]:
    def value(row: Row) -> str:
        text = str(FIELDS[field](row))
        return empty if empty and text in ("", "Unknown") else text

    return Column(letter, names, title, value)


_COLUMNS = [
    _column("a", "Account", "ACCOUNT", "Account", "(null)"),
    _column("A", "JobID", "JOBID", "JobIDRaw"),
    _column("b", "tres-per-node Gres", "TRES_PER_NODE", "Gres"),
    _column("C", "NumCPUs", "CPUS", "NCPUS"),
    _column("D", "NumNodes", "NODES", "NNodes"),
    _column("e", "EndTime", "END_TIME", "End", "N/A"),
    _column("E", "Dependency", "DEPENDENCY", "Dependency"),
    _column("F", "ArrayJobID", "ARRAY_JOB_ID", "ArrayJobID"),
    _column("i", "JobArrayID", "JOBID", "JobID"),
    _column("j", "Name", "NAME", "JobName"),
    _column("K", "ArrayTaskID", "ARRAY_TASK_ID", "ArrayTaskID"),
    _column("l", "TimeLimit", "TIME_LIMIT", "TimelimitShort"),
    _column("L", "TimeLeft", "TIME_LEFT", "TimeLeft"),
    _column("m", "MinMemory", "MIN_MEMORY", "ReqMem"),
    _column("M", "TimeUsed", "TIME", "TimeUsed"),
    _column("N", "NodeList", "NODELIST", "NodeList"),
    _column("o", "Command", "COMMAND", "Command"),
    _column("P", "Partition", "PARTITION", "Partition"),
    _column("q", "QOS", "QOS", "QOS", "(null)"),
    _column("Q", "PriorityLong Priority", "PRIORITY", "Priority"),
    _column("r", "Reason", "REASON", "Reason"),
    _column("R", "ReasonList", "NODELIST(REASON)", "ReasonList"),
    _column("S", "StartTime", "START_TIME", "Start", "N/A"),
    _column("t", "StateCompact", "ST", "StateCompact"),
    _column("T", "State", "STATE", "State"),
    _column("u", "UserName", "USER", "User"),
    _column("V", "SubmitTime", "SUBMIT_TIME", "Submit"),
    _column("y", "Nice", "NICE", "Nice"),
    _column("Z", "WorkDir", "WORK_DIR", "WorkDir"),
    _column("", "tres-alloc", "TRES_ALLOC", "ReqTRES"),
    _column("", "StdOut", "STDOUT", "StdOut"),
    _column("", "StdErr", "STDERR", "StdErr"),
    _column("", "RestartCnt", "RESTART_COUNT", "Restarts"),
]


def main(arguments: list[str]) -> int:
    given, others = GRAMMAR.read_argv(arguments, anywhere=True)
    if others:
        raise Refusal(f"{others[0]!r} is not an option: name jobs with -j")
    options = by_name(given)
    if "Format" in options:
        form = long_format(options["Format"].value, _COLUMNS)
    else:
        usual = _LONG if "long" in options else os.environ.get("SQUEUE_FORMAT", _USUAL)
        form = short_format(options["format"].value if "format" in options else usual, _COLUMNS)
    rows = sorted(
        with_client(lambda client: chosen_rows(client, given)), key=lambda row: row.state != "PENDING"
    )
    for key in reversed(listed(given, "sort")):
        _sort(rows, key)
    with_header = "noheader" not in options
    show([time.ctime()] * (with_header and "long" in options) + list(lines(form, rows, with_header)))
    return 0


def _sort(rows: list[Row], key: str) -> None:
    if not (column := next((each for each in _COLUMNS if each.letter == key.lstrip("+-") != ""), None)):
        raise Refusal(f"--sort: {key} is not supported: use a letter of --format")

    def natural(row: Row) -> list[str]:
        return [
            part.zfill(12) if part.isdigit() else part
            for part in re.split("([0-9]+)", str(column.value(row)))
        ]

    rows.sort(key=natural, reverse=key.startswith("-"))


async def chosen_rows(client: AsyncClient, given: list[Option]) -> list[Row]:
    options = by_name(given)
    states = states_named(listed(given, "states")) or _ACTIVE
    users = owners(client, listed(given, "user", "users")) | ({client.identity} if "me" in options else set())
    names, now = listed(given, "name"), datetime.now(UTC)

    def is_recent(job: JobSummary) -> bool:
        return not job.ended_at or (now - job.ended_at).total_seconds() < MIN_JOB_AGE_S

    if ids := listed(given, "jobs"):
        rows, unknown = await named_rows(client, ids, "array" in options)
        if unknown == ids[:1] == ids:
            raise Refusal("Invalid job id specified")
    else:
        rows = await listed_rows(
            client, "array" in options, users, names, UNFINISHED * (states <= _ACTIVE), is_recent
        )
    nodes = set(hosts_in(",".join(each.value for each in given if each.name == "nodelist")))
    filters = {
        "User": users,
        "JobName": names,
        "Partition": listed(given, "partition"),
        "Account": listed(given, "account"),
    }
    return [
        row
        for row in rows
        if row.state in states
        and all(FIELDS[field](row) in wanted for field, wanted in filters.items() if wanted)
        and not (nodes and nodes.isdisjoint(row.nodes))
    ]
