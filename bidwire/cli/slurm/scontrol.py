"""scontrol: holds, requeues and changes jobs, and drains nodes. `scontrol_show.py` has its `show`."""

from datetime import UTC, datetime
from typing import Any

from bidwire.cli.slurm.scontrol_show import show_records
from bidwire.cli.slurm.session import show, with_client
from bidwire.client.async_client import AsyncClient
from bidwire.client.slurm_numbers import find_job
from bidwire.slurm import units
from bidwire.slurm.runtime import layout, values
from bidwire.slurm.runtime.arguments import Grammar, Option, by_name
from bidwire.slurm.runtime.lists import hosts_in
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.runtime.scontrol import show_hosts
from bidwire.slurm.timing import HELD_UNTIL_S
from bidwire_shared.model.job import URGENT_PRIORITY
from bidwire_shared.protocol.views import JobStatus

USAGE = """scontrol [OPTIONS] show job|node|partition|config|hostnames [NAME]
       scontrol hold|release|requeue ID...
       scontrol update JobId=ID TimeLimit=|StartTime=|Nice=|ArrayTaskThrottle=
       scontrol update NodeName=NAME State=DRAIN|RESUME
       scontrol ping"""
GRAMMAR = Grammar("-a,all -M,clusters= -d,details local -o,oneliner -Q,quiet")


def main(arguments: list[str]) -> int:
    given, words = GRAMMAR.read_argv(arguments, anywhere=True)
    verb, rest = (words[0].lower() if words else ""), words[1:]
    if show_hosts(words):
        return 0
    if verb == "show" and rest:
        entity, _, name = rest[0].partition("=")
        show_records(entity.lower(), ",".join(filter(None, [name, *rest[1:]])), "oneliner" in by_name(given))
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
