"""Each field by which squeue, sacct and scontrol show a row."""

import os
from collections.abc import Callable
from datetime import UTC, datetime

from bidwire.cli.slurm.rows import STATES, Row
from bidwire.cli.slurm.stuck import needs_attention
from bidwire.slurm.runtime.file_names import file_name
from bidwire.slurm.runtime.layout import SETTING
from bidwire.slurm.runtime.lists import write_indices
from bidwire.slurm.runtime.numbers import element_number, number_of
from bidwire.slurm.timing import HELD_UNTIL_S
from bidwire.slurm.units import write_duration

_WAITS_FOR_JOB = ("waiting for job", "it runs after")


def _array_indices(row: Row) -> str:
    most = row.job.spec.max_running
    return write_indices(row.indices) + (f"%{most}" if most and row.indices[1:] else "")


def _job_id(row: Row) -> str:
    number = number_of(row.job.id)
    if not row.indices:
        return str(number)
    return f"{number}_[{_array_indices(row)}]" if row.indices[1:] else f"{number}_{row.indices[0]}"


def _raw_id(row: Row) -> str:
    return str(element_number(row.job.id, row.task.index, row.job.spec.count))


def _reason(row: Row) -> str:
    job, reason = row.job, row.job.reason or ""
    if row.state != "PENDING":
        return {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit"}.get(row.state, "None")
    if (job.spec.start_at or 0) > datetime.now(UTC).timestamp():
        return "JobHeldUser" if job.spec.start_at == HELD_UNTIL_S else "BeginTime"
    if job.spec.max_running and job.counts["running"] >= job.spec.max_running:
        return "JobArrayTaskLimit"
    if (job.spec.after or job.spec.after_any) and reason.startswith(_WAITS_FOR_JOB):
        return "DependencyNeverSatisfied" if reason.startswith("it runs after") else "Dependency"
    # Where waiting will not help, Bidwire's own words say what will.
    return reason if needs_attention(reason) else "Resources"


def _exit_code(row: Row) -> str:
    if row.state in ("CANCELLED", "TIMEOUT", "OUT_OF_MEMORY") and row.attempt:
        return "0:125" if row.state == "OUT_OF_MEMORY" else "0:15"
    return f"{(row.attempt and row.attempt.exit_code) or 0}:0"


def _time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%dT%H:%M:%S}" if moment else "Unknown"


def _limit(row: Row, less_s: int = 0, short: bool = False) -> str:
    limit_s = row.job.spec.timeout_s
    return write_duration(limit_s - less_s, short=short) if limit_s else "UNLIMITED"


def _cpus(row: Row) -> int:
    return -(-row.job.spec.resources.cpu_milli // 1000) * row.job.spec.nodes


def _memory(row: Row, nodes: int = 1) -> str:
    mib = row.job.spec.resources.memory_bytes * nodes >> 20
    return f"{mib >> 10}G" if mib and mib % 1024 == 0 else f"{mib}M" if mib else "0"


def _gres(row: Row) -> str:
    need = row.job.spec.resources
    return ":".join(["gres/gpu", *need.gpu_models[:1], str(need.gpu_count)]) if need.gpu_count else "N/A"


def _tres(row: Row) -> str:
    spec = row.job.spec
    gpus = f",gres/gpu={spec.resources.gpu_count * spec.nodes}" if spec.resources.gpu_count else ""
    return f"cpu={_cpus(row)}{gpus},mem={_memory(row, spec.nodes)},node={spec.nodes}"


def _file(row: Row, stream: str) -> str:
    if not (pattern := row.variable(SETTING + stream) or row.variable(SETTING + "OUTPUT")):
        return ""
    env = row.job.spec.env | {
        "SLURM_JOB_ID": _raw_id(row),
        "SLURM_ARRAY_JOB_ID": str(number_of(row.job.id)),
        "SLURM_NODEID": "0",
        "SLURM_PROCID": "0",
        "SLURMD_NODENAME": next(iter(row.nodes), "%N"),
        **({"SLURM_ARRAY_TASK_ID": str(row.indices[0])} if row.indices else {}),
    }
    return os.path.join(row.job.spec.workdir, file_name(pattern, env))


def _command(row: Row) -> str:
    is_script = "SLURM_JOB_NAME" in row.job.spec.env
    return (row.variable(SETTING + "SCRIPT") if is_script else " ".join(row.job.spec.command)) or "(null)"


FIELDS: dict[str, Callable[[Row], object]] = {
    "Account": lambda row: row.variable("SLURM_JOB_ACCOUNT"),
    "AllocTRES": lambda row: _tres(row) if row.attempt else "",
    "ArrayJobID": lambda row: number_of(row.job.id),
    "ArrayTaskID": lambda row: _array_indices(row) or "N/A",
    "Cluster": lambda _: "bidwire",
    "Command": _command,
    "CPUTime": lambda row: write_duration(row.elapsed_s * _cpus(row)),
    "CPUTimeRAW": lambda row: row.elapsed_s * _cpus(row),
    "Dependency": lambda row: row.variable("SLURM_JOB_DEPENDENCY") or "(null)",
    "Elapsed": lambda row: write_duration(row.elapsed_s),
    "ElapsedRaw": lambda row: row.elapsed_s,
    "End": lambda row: _time(row.ended_at),
    "ExitCode": _exit_code,
    "Gres": _gres,
    "JobID": _job_id,
    "JobIDRaw": _raw_id,
    "JobName": lambda row: row.job.name or row.job.id,
    "MaxRSS": lambda row: f"{peak >> 10}K" if (peak := row.usage.peak_memory_bytes) else "",
    "NCPUS": _cpus,
    "Nice": lambda row: -row.job.spec.priority,
    "NNodes": lambda row: row.job.spec.nodes,
    "NodeList": lambda row: ",".join(row.nodes),
    "NTasks": lambda row: row.variable("SLURM_NTASKS") or row.job.spec.nodes,
    "Partition": lambda row: row.partition,
    "Priority": lambda row: row.job.spec.priority,
    "QOS": lambda row: row.variable("SLURM_JOB_QOS"),
    "Reason": _reason,
    "ReasonList": lambda row: ",".join(row.nodes) if row.task.state == "running" else f"({_reason(row)})",
    "ReqMem": _memory,
    "ReqTRES": _tres,
    "Restarts": lambda row: max(len(row.task.attempts) - (row.task.state != "queued"), 0),
    "Start": lambda row: _time(row.started_at),
    "State": lambda row: row.state,
    "StateCompact": lambda row: STATES[row.state],
    "StdErr": lambda row: _file(row, "ERROR"),
    "StdOut": lambda row: _file(row, "OUTPUT"),
    "Submit": lambda row: _time(row.job.submitted_at),
    "TimeLeft": lambda row: _limit(row, row.elapsed_s, short=True),
    "Timelimit": _limit,
    "TimelimitShort": lambda row: _limit(row, short=True),
    "TimeUsed": lambda row: write_duration(row.elapsed_s, short=True),
    "TotalCPU": lambda row: "" if row.usage.cpu_s is None else write_duration(row.usage.cpu_s),
    "User": lambda row: row.job.owner,
    "WorkDir": lambda row: row.job.spec.workdir,
}
