"""scontrol: shows jobs, nodes, partitions and the configuration, and holds, requeues and changes jobs."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from bidwire.cli.slurm.fields import FIELDS
from bidwire.cli.slurm.rows import UNFINISHED, Row, listed_rows, named_rows
from bidwire.cli.slurm.session import show, with_client
from bidwire.cli.slurm.sinfo import Group, node_features, node_gres, node_state, partitions
from bidwire.cli.slurm.squeue import MIN_JOB_AGE_S
from bidwire.client.async_client import AsyncClient
from bidwire.client.slurm_numbers import find_job
from bidwire.slurm import units
from bidwire.slurm.runtime import layout, values
from bidwire.slurm.runtime.arguments import Grammar, Option, by_name
from bidwire.slurm.runtime.lists import MAX_ARRAY_SIZE, hosts_in
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.runtime.scontrol import show_hosts
from bidwire.slurm.timing import HELD_UNTIL_S
from bidwire_shared.model.job import URGENT_PRIORITY
from bidwire_shared.protocol.node_views import NodeView
from bidwire_shared.protocol.views import JobStatus
from bidwire_shared.text import printable

USAGE = """scontrol [OPTIONS] show job|node|partition|config|hostnames [NAME]
       scontrol hold|release|requeue ID...
       scontrol update JobId=ID TimeLimit=|StartTime=|Nice=|ArrayTaskThrottle=
       scontrol update NodeName=NAME State=DRAIN|RESUME
       scontrol ping"""
GRAMMAR = Grammar("-a,all -M,clusters= -d,details local -o,oneliner -Q,quiet")
_CONFIG = {
    "ClusterName": "bidwire",
    "KillWait": f"{values.KILL_WAIT_S:.0f} sec",
    "MaxArraySize": MAX_ARRAY_SIZE,
    "MinJobAge": f"{MIN_JOB_AGE_S} sec",
}
# The lines of `show job`. A word is a field's label, and after a colon its name in `FIELDS`, if that differs.
_JOB_LINES = (
    "UserId:User",
    "Priority Nice Account QOS",
    "JobState:State Reason Dependency",
    "Restarts ExitCode",
    "RunTime:Elapsed TimeLimit:Timelimit",
    "SubmitTime:Submit",
    "StartTime:Start EndTime:End",
    "Partition",
    "NodeList",
    "NumNodes:NNodes NumCPUs:NCPUS NumTasks:NTasks",
    "TRES:ReqTRES",
    "MinMemoryNode:ReqMem",
    *("Command", "WorkDir", "StdErr", "StdOut"),
)


def main(arguments: list[str]) -> int:
    given, words = GRAMMAR.read_argv(arguments, anywhere=True)
    verb, rest = (words[0].lower() if words else ""), words[1:]
    if show_hosts(words):
        return 0
    if verb == "show" and rest:
        entity, _, name = rest[0].partition("=")
        _show(entity.lower(), ",".join(filter(None, [name, *rest[1:]])), "oneliner" in by_name(given))
    elif verb == "ping":
        with_client(lambda client: client.nodes())
        show(["Slurmctld(primary) at bidwire is UP"])
    elif verb in ("hold", "uhold", "release", "requeue") and rest:
        ids = [
            text.rpartition("=")[2] for word in rest for text in ([word] if "[" in word else word.split(","))
        ]
        with_client(lambda client: _steer(client, verb, ids))
    elif verb == "update" and rest:
        with_client(lambda client: _update(client, rest))
    else:
        raise Refusal(f"{' '.join(words[:2]) or 'a prompt'} is not supported: see `scontrol --help`")
    return 0


def _show(entity: str, names: str, on_one_line: bool) -> None:
    records: Iterable[list[str]]
    if entity.startswith("conf"):
        return show(f"{name:23} = {value}" for name, value in _CONFIG.items())
    if entity in ("job", "jobs", "jobid"):
        records = map(_job_record, with_client(lambda client: _jobs(client, names)))
    elif entity.startswith(("node", "part")):
        nodes = with_client(lambda client: client.nodes())
        if entity.startswith("node"):
            known = {node.name: _node_record(node) for node in nodes}
        else:
            known = {group.partition: _partition_record(group) for group in partitions(nodes)}
        if unknown := set(hosts_in(names)) - set(known):
            raise Refusal(f"{min(unknown)} not found: see `sinfo`")
        records = (known[name] for name in hosts_in(names) or known)
    else:
        raise Refusal(f"show {entity} is not supported: see `scontrol --help`")
    between, ending = (" ", "") if on_one_line else ("\n   ", "\n")
    return show(between.join(map(printable, record)) + ending for record in records)


async def _jobs(client: AsyncClient, names: str) -> list[Row]:
    if not names:
        return await listed_rows(client, False, (), (), UNFINISHED)
    rows, unknown = await named_rows(client, [names], False)
    if unknown:
        raise Refusal("Invalid job id specified")
    return rows


def _job_record(row: Row) -> list[str]:
    def pairs(line: str) -> Iterator[str]:
        for word in line.split():
            label, _, field = word.partition(":")
            value = FIELDS[field or label](row)
            yield f"{label}={'(null)' if value == '' else value}"

    array = "ArrayJobId:ArrayJobID ArrayTaskId:ArrayTaskID" if row.indices else ""
    return [" ".join(pairs(line)) for line in (f"JobId:JobIDRaw {array} JobName", *_JOB_LINES)]


def _node_record(node: NodeView) -> list[str]:
    total, free = node.total, node.free
    return [
        f"NodeName={node.name} Arch={node.labels.get('arch', '')}",
        f"CPUAlloc={-((free.cpu_milli - total.cpu_milli) // 1000)} CPUTot={total.cpu_milli // 1000}",
        f"AvailableFeatures={node_features(node)}",
        f"Gres={node_gres(node)}",
        f"RealMemory={total.memory_bytes >> 20} AllocMem={total.memory_bytes - free.memory_bytes >> 20}",
        f"State={node_state(node).upper()}",
        f"Partitions={node.pool}",
    ]


def _partition_record(group: Group) -> list[str]:
    cpus = sum(node.total.cpu_milli // 1000 for node in group.nodes)
    return [
        f"PartitionName={group.partition}",
        f"Default={'YES' if group.is_default else 'NO'}",
        "DefaultTime=NONE MaxNodes=UNLIMITED MaxTime=UNLIMITED",
        f"Nodes={','.join(node.name for node in group.nodes)}",
        f"State=UP TotalCPUs={cpus} TotalNodes={len(group.nodes)}",
    ]


async def _whole_job(client: AsyncClient, text: str) -> JobStatus:
    job, places = await find_job(client, text)
    if places is not None:
        raise Refusal(f"{text} is an element, and an array changes as a whole: give the array's id")
    return job


async def _steer(client: AsyncClient, verb: str, ids: list[str]) -> None:
    for text in ids:
        if verb == "requeue":
            await _requeue(client, text)
        elif verb != "release":
            await client.update(
                (await _whole_job(client, text)).id, at=datetime.fromtimestamp(HELD_UNTIL_S, UTC).isoformat()
            )
        elif (job := await _whole_job(client, text)).spec.start_at == HELD_UNTIL_S:
            await client.update(job.id, at="now")


async def _requeue(client: AsyncClient, text: str) -> None:
    """A script that runs is asked from within, so that its job never ends and sets off no dependency."""
    job, places = await find_job(client, text)
    tasks = (await client.status(job.id, tasks=places, limit=job.spec.count)).tasks
    if all(task.state == "succeeded" for task in tasks):
        raise Refusal(f"job {text} has succeeded: run it again with `bidwire rerun {job.id}`")
    for task in (task for task in tasks if task.state == "running"):
        if job.spec.requeue_on is None or "SLURM_JOB_NAME" not in job.spec.env:
            raise Refusal(f"job {text} cannot be requeued while it runs: cancel it, and then requeue it")
        async with await client.exec(job.id, layout.command("requeue"), task=task.index) as stream:
            if await stream.wait():
                raise Refusal(f"job {text} is being stopped: requeue it once it has ended")
    await client.retry(job.id, tasks=places)


async def _update(client: AsyncClient, words: list[str]) -> None:
    if words[0].lower() in ("job", "jobid", "node", "nodename") and words[1:]:
        words = [f"{words[0]}={words[1]}", *words[2:]]
    pairs = {name.lower(): value for name, _, value in (word.partition("=") for word in words)}
    if nodes := pairs.pop("nodename", None) or pairs.pop("node", None):
        pairs.pop("reason", None)
        steer = {"drain": client.drain, "resume": client.resume, "undrain": client.resume}.get(
            pairs.pop("state", "").lower()
        )
        if pairs or not steer:
            raise Refusal("of a node, only State=DRAIN and State=RESUME are supported")
        for node in hosts_in(nodes):
            await steer(node)
    elif text := pairs.pop("jobid", None) or pairs.pop("job", None):
        job = await _whole_job(client, text)
        await client.update(
            job.id, **dict(_change(job, Option(name, value)) for name, value in pairs.items())
        )
    else:
        raise Refusal("update needs JobId=ID or NodeName=NAME")


def _change(job: JobStatus, option: Option) -> tuple[str, Any]:
    if option.name == "timelimit":
        if job.counts["running"] and job.spec.env.get(layout.SETTING + "SIGNAL"):
            raise Refusal(
                "the job runs, and its --signal would still come before the old limit: requeue it first"
            )
        sign = {"+": 1, "-": -1}.get(option.value[:1], 0) if option.value != "-1" else 0
        limit_s: float | None = values.limit_s(option._replace(value=option.value[abs(sign) :]))
        if sign:
            limit_s = job.spec.timeout_s and job.spec.timeout_s + sign * (limit_s or 0)
        return "timeout", "none" if limit_s is None else f"{limit_s}s"
    if option.name == "starttime":
        return "at", units.moment(option).isoformat()
    if option.name == "nice":
        return "priority", min(-option.number(-(10**9), 10**9), URGENT_PRIORITY - 1)
    if option.name == "arraytaskthrottle":
        return "max_running", option.number(0) or "none"
    raise Refusal(f"{option.name} cannot be changed here: see `scontrol --help`, and `bidwire update --help`")
