"""`bidwire run`: submits a job and stays with it. Start-up time counts most here: import nothing heavy."""

import asyncio
import contextlib
import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click
from msgspec.structs import replace

from bidwire.cli.display.job_messages import (
    start_messages,
)
from bidwire.cli.display.output import say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.display.task_output import (
    goes_to_one_place,
    tag_lines_flag,
)
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.job import JobCommand, job_flags, job_from_flags, script_from_flags
from bidwire.cli.following import Manner, catch_signals, follow_until_signal, until_first
from bidwire.cli.session import say_outage
from bidwire.cli.streaming import warn_of_unread_input
from bidwire.client.async_client import AsyncClient
from bidwire.home.discovery import find_cluster, require_cluster
from bidwire.jobfile.terminals import callers_terminal
from bidwire_shared.errors import InputError
from bidwire_shared.files.text_file import STDIN
from bidwire_shared.model.job import JobSpec
from bidwire_shared.transport.address import Address

if TYPE_CHECKING:
    from bidwire.slurm.script_job import ScriptJob


@click.command(cls=JobCommand)
@job_flags
@click.option(
    "--local/--no-local",
    default=None,
    help="Force, or forbid, a temporary cluster on this machine. Default: only if no cluster is known.",
)
@tag_lines_flag
@cluster_flags
def run(
    local: bool | None,
    tag_lines: bool,
    url: str | None,
    credentials: str | None,
    prefix: str | None,
    **job: Any,
) -> None:
    """Run a job, stream its output and exit with its code.

    Ctrl-C cancels the job, or with -t goes to it. Ctrl-\\ or a hang-up leaves it running.

    \b
    Examples:
      bidwire run -- echo hello
      bidwire run --gpu 1 --upload . --output model.pt -- python train.py
      bidwire run -f job.yaml
      bidwire run -i -- wc -l < data.csv
    """
    if local and url:
        raise InputError("--local and --url name different clusters: give one of them")
    if (job["stdin"] or job["tty"]) and STDIN in (job["file"], job["each_line"]):
        raise InputError("standard input cannot give both the job and its input: put the job in a file")
    run_job(
        script_from_flags(job) or job_from_flags(job), local, (url, credentials, prefix), Manner(tag_lines)
    )


def run_job(
    job: "JobSpec | ScriptJob",
    local: bool | None,
    cluster: tuple[str | None, str | None, str | None],
    manner: Manner,
) -> NoReturn:
    """`cluster` has the values of `cluster_flags`."""
    spec, script = (job, None) if isinstance(job, JobSpec) else (job.draft, job)
    if spec.cron:
        raise InputError(
            "a job with cron is a schedule, which never ends and has no output of its own:"
            " use `bidwire submit`, or add --cron none to run it once"
        )
    if spec.tty:
        spec = replace(spec, terminal=callers_terminal())
    # Replicas are compared by their stdout alone.
    if goes_to_one_place() and not spec.verify:
        spec = replace(spec, merge_output=True)
    address = None if local else (find_cluster if local is None else require_cluster)(*cluster)
    if address is None:
        why = "" if local else "no cluster is known, so "
        say(f"{why}starting a temporary cluster on this machine (`bidwire up` starts a lasting one)")
    sys.exit(asyncio.run(_run(spec, script, address, manner)))


async def _run(spec: JobSpec, script: "ScriptJob | None", address: Address | None, manner: Manner) -> int:
    signals = catch_signals()
    async with contextlib.AsyncExitStack() as stack:
        temporary = address is None
        if address is None:
            from bidwire.local.temporary.cluster import temporary_cluster

            # An engine that is named is checked before the node joins, and the others not at all.
            address = await stack.enter_async_context(temporary_cluster([{"engines": [spec.engine]}]))
        if not signals.empty():
            return 128 + signals.get_nowait()
        client = await stack.enter_async_context(
            AsyncClient(address, on_outage=say_outage, on_transfer=progress_bar.show)
        )
        if script:
            from bidwire.client.slurm_scripts import script_spec

            spec = replace(
                await script_spec(client, script), terminal=spec.terminal, merge_output=spec.merge_output
            )
        if spec.upload_hashes:
            uploading, leaving = asyncio.create_task(client.upload(spec)), asyncio.create_task(signals.get())
            with progress_bar:
                await until_first(uploading, leaving)
            if not leaving.cancelled():
                return 128 + leaving.result()
            spec = uploading.result()
        job = await (client._submit_script(spec) if script else client.submit(spec))
        if job.never_fits and temporary:
            await job.cancel()
            say(f"this machine cannot run the job: {job.never_fits}")
            return 1
        if job.never_fits:
            say(f"job {job.id} stays queued: {job.never_fits}")
        if job.no_room:
            say(job.no_room)
        for line in start_messages(job.id, spec, temporary):
            say(line)
        if temporary and (spec.outputs or spec.checkpoint) and spec.publisher == "cluster":
            from bidwire.cli.saving import saving_outputs

            await stack.enter_async_context(saving_outputs(job, address))
        if not spec.takes_input:
            warning = asyncio.create_task(warn_of_unread_input())
            stack.callback(warning.cancel)
        return await follow_until_signal(job, spec, signals, temporary, manner)
