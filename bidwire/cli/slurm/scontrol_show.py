"""`scontrol show`: the records of jobs, nodes, partitions and the configuration."""

from collections.abc import Iterable, Iterator

from bidwire.cli.slurm.fields import FIELDS
from bidwire.cli.slurm.rows import UNFINISHED, Row, listed_rows, named_rows
from bidwire.cli.slurm.session import show, with_client
from bidwire.cli.slurm.sinfo import Group, node_features, node_gres, node_state, partitions
from bidwire.cli.slurm.squeue import MIN_JOB_AGE_S
from bidwire.client.async_client import AsyncClient
from bidwire.slurm.runtime import values
from bidwire.slurm.runtime.lists import MAX_ARRAY_SIZE, hosts_in
from bidwire.slurm.runtime.refusal import Refusal
from bidwire_shared.protocol.node_views import NodeView
from bidwire_shared.text import printable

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


def show_records(entity: str, names: str, on_one_line: bool) -> None:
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
