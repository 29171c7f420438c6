"""scancel: cancels jobs and elements of arrays, or sends them a signal."""

import signal

from bidwire.cli.slurm.rows import states_named
from bidwire.cli.slurm.session import items_in, listed, tell, with_client
from bidwire.cli.slurm.squeue import chosen_rows
from bidwire.client.async_client import AsyncClient
from bidwire.client.slurm_numbers import find_job
from bidwire.slurm.runtime import layout
from bidwire.slurm.runtime.arguments import Grammar, Option, by_name
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.runtime.values import signal_named
from bidwire_shared.errors import InputError

USAGE = "scancel [OPTIONS] [ID[_INDEX]]..."
GRAMMAR = Grammar("""
    -A,account= -b,batch -M,clusters= -f,full jobname= me -n,name= -w,nodelist= -p,partition= -Q,quiet
    -s,signal= -t,state= -u,user= -v,verbose
""")
# Each with squeue's name for it.
_FILTERS = {name: name for name in ("account", "me", "name", "nodelist", "partition", "user")}
_FILTERS |= {"jobname": "name", "state": "states"}


def main(arguments: list[str]) -> int:
    given, words = GRAMMAR.read_argv(arguments, anywhere=True)
    ids = [text for word in words for text in items_in(word)]
    filters = [option._replace(name=_FILTERS[option.name]) for option in given if option.name in _FILTERS]
    if empty := next(
        (option for option in filters if option.name != "me" and not option.value.strip(",")), None
    ):
        raise empty.refusal("it is empty, as after a variable that is not set: give a value")
    if not (ids or filters):
        raise Refusal("No job identification provided")
    if step := next((text for text in ids if "." in text), None):
        raise Refusal(
            f"{step} is a step, and only whole jobs can be cancelled: leave out the dot and the rest"
        )
    return with_client(lambda client: _cancel(client, ids, filters, by_name(given)))


async def _cancel(
    client: AsyncClient, ids: list[str], filters: list[Option], options: dict[str, Option]
) -> int:
    number = signal_named(options["signal"].value) if "signal" in options else signal.SIGKILL
    # Without ids, another's jobs are touched only if --user names them, even for an admin.
    if not ids and "user" not in options:
        filters = [*filters, Option("me", "")]
    if number != signal.SIGKILL:  # Only what runs can get a signal.
        if "RUNNING" not in states_named(listed(filters, "states") or ["R"]):
            return 0
        filters = [*(option for option in filters if option.name != "states"), Option("states", "R")]
    failed = False
    for text in ids or [""]:
        try:
            if number == signal.SIGKILL:
                for job, tasks in (await _tasks(client, text, filters)).items():
                    await client.cancel(job, tasks=tasks)
            else:
                await _signal(client, await _tasks(client, text, filters), number, options)
        except InputError as error:
            # As in Slurm, a job that is gone counts as cancelled.
            failed |= error.code != "not_found"
            if error.code != "not_found" or "quiet" not in options:
                tell("scancel", f"error: {error.message}")
    return int(failed)


async def _tasks(client: AsyncClient, text: str, filters: list[Option]) -> dict[str, list[int] | None]:
    """By job. None is all of a job's."""
    places = None
    if text:
        job, places = await find_job(client, text)
        if not filters:
            return {job.id: places}
        filters = [*filters, Option("jobs", job.id)]
    found: dict[str, list[int]] = {}
    for row in await chosen_rows(client, [*filters, Option("array", "")]):
        if places is None or row.task.index in places:
            found.setdefault(row.job.id, []).append(row.task.index)
    return dict(found)


async def _signal(
    client: AsyncClient, tasks: dict[str, list[int] | None], number: int, options: dict[str, Option]
) -> None:
    whom = "full" if "full" in options else "batch" if "batch" in options else "steps"
    for job, places in tasks.items():
        if "SLURM_JOB_NAME" not in (await client.status(job, limit=0)).spec.env:
            raise InputError(
                f"job {job} is not a script of yours, so it takes no --signal: use `bidwire exec`"
            )
        for task in places or ():
            command = layout.command("signal", str(int(number)), whom)
            async with await client.exec(job, command, task=task) as stream:
                await stream.wait()
