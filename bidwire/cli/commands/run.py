"""`bidwire run`: submits a job and stays with it. Start-up time counts most here: import nothing heavy."""

import asyncio
import contextlib
import os
import signal
import stat
import sys
import time
from typing import Any

import click
from msgspec.structs import replace

from bidwire.cli.display.job_messages import (
    JobReporter,
    end_messages,
    exit_code,
    start_messages,
    task_progress,
)
from bidwire.cli.display.output import discard_stdout, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.display.task_output import (
    Gaps,
    TaskPrinter,
    goes_to_one_place,
    has_several_ranks,
    has_several_tasks,
    label_flag,
)
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.job import job_flags, job_from_flags
from bidwire.cli.session import say_outage
from bidwire.client.async_client import AsyncClient, AsyncJob
from bidwire.home.discovery import find_cluster, require_cluster
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.views import JobStatus
from bidwire_shared.transport.address import Address

_WATCHED_TASKS = 16
_REPORT_PAUSE_S = 0.1
# A wrapper such as `timeout` can deliver one signal twice.
_SAME_SIGNAL_S = 0.5
_LEAVING_SIGNALS = (signal.SIGHUP, signal.SIGQUIT)


@click.command()
@job_flags
@click.option(
    "--local/--no-local",
    default=None,
    help="Force, or forbid, a temporary cluster on this machine. Default: only if no cluster is known.",
)
@label_flag
@cluster_flags
def run(
    local: bool | None, label: bool, url: str | None, credentials: str | None, prefix: str | None, **job: Any
) -> None:
    """Run a job, stream its output and exit with its code.

    Ctrl-C cancels the job. Ctrl-\\ or a hang-up leaves it running.

    \b
    Examples:
      bidwire run -- echo hello
      bidwire run --gpu 0.5 --memory 8GiB -- python train.py
      bidwire run -f job.yaml
    """
    if local and url:
        raise InputError("--local and --url name different clusters: give one of them")
    spec = job_from_flags(job)
    if spec.cron:
        raise InputError(
            "a job with cron is a schedule, which never ends and has no output of its own:"
            " use `bidwire submit`, or add --cron none to run it once"
        )
    # Replicas are compared by their stdout alone.
    if goes_to_one_place() and not spec.verify:
        spec = replace(spec, merge_output=True)
    address = (
        None if local else (find_cluster if local is None else require_cluster)(url, credentials, prefix)
    )
    if address is None:
        why = "" if local else "no cluster is known, so "
        say(f"{why}starting a temporary cluster on this machine (`bidwire up` starts a lasting one)")
    sys.exit(asyncio.run(_run(spec, address, label)))


async def _run(spec: JobSpec, address: Address | None, label: bool) -> int:
    signals = _catch_signals()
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
        if spec.upload_hashes:
            uploading, leaving = asyncio.create_task(client.upload(spec)), asyncio.create_task(signals.get())
            with progress_bar:
                await _first(uploading, leaving)
            if not leaving.cancelled():
                return 128 + leaving.result()
            spec = uploading.result()
        job = await client.submit(spec)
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
        return await _follow_until_signal(job, spec, signals, temporary, label)


async def _first(*tasks: asyncio.Task[Any]) -> None:
    """Wait for one to end, and then for the others to be cancelled."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _catch_signals() -> asyncio.Queue[int]:
    """Signals wait in a queue, so that none can cut short a submission or a cluster's clean-up."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    caught = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        caught.append(signal.SIGHUP)
    for number in caught:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def _follow_until_signal(
    job: AsyncJob, spec: JobSpec, signals: asyncio.Queue[int], temporary: bool, label: bool
) -> int:
    """Stay until the job has ended, or the user has left."""
    following = asyncio.create_task(_follow(job, spec, label))
    signalled = asyncio.create_task(_handle_signals(job, signals))
    try:
        await _first(following, signalled)
        if not following.cancelled():
            return following.result()
        if signalled.result() - 128 in _LEAVING_SIGNALS or not temporary:
            await _leave(job, signals, temporary)
        return signalled.result()
    except OSError as error:  # The output cannot be written, which is no reason to lose the work.
        await _leave(job, signals, temporary)
        if isinstance(error, BrokenPipeError):
            raise
        discard_stdout()
        again = "" if temporary else f": `bidwire logs {job.id} -f` prints it again"
        raise ClusterError(f"cannot write the job's output ({error.strerror}){again}", "system") from None


async def _leave(job: AsyncJob, signals: asyncio.Queue[int], temporary: bool) -> None:
    if not temporary:
        return say(f"leaving job {job.id} to the cluster: see `bidwire status {job.id}`")
    # The cluster is about to go, so the tasks get their stop signal and their grace now.
    await job.cancel()
    return await _first(asyncio.create_task(job.wait()), asyncio.create_task(_next_signal_of_user(signals)))


async def _next_signal_of_user(signals: asyncio.Queue[int]) -> None:
    """A terminal that closes may hang up more than once."""
    while await signals.get() == signal.SIGHUP:
        pass


async def _follow(job: AsyncJob, spec: JobSpec, label: bool) -> int:
    reporter, started = JobReporter(job.never_fits), time.monotonic()
    several = has_several_tasks(spec)
    with_bar = several and not spec.keeps_running and not _is_piped()

    def report(status: JobStatus, printing: int = 0) -> None:
        for line in reporter.new_messages(status, time.monotonic() - started, printing):
            say(line)

    async def watch() -> None:
        # The output's reader meets the same trouble, and reports it.
        with contextlib.suppress(ClusterError, InputError):
            async for status in job.watch(limit=_WATCHED_TASKS):
                report(status)
                if with_bar:
                    progress_bar.show(*task_progress([status], started))
                await asyncio.sleep(_REPORT_PAUSE_S)

    printer = TaskPrinter(several, label, has_several_ranks(spec))
    with progress_bar, printer.live(lambda tasks: job.status(tasks=tasks)):
        watching = asyncio.create_task(watch())
        try:
            gaps, latest = Gaps(), 0
            async for output in job.logs(attempt="accepted" if spec.verify else None, follow=True):
                # Where an attempt runs is said before what it prints, however quick it is.
                if output.attempt > latest:
                    latest = output.attempt
                    with contextlib.suppress(ClusterError):
                        report(await job.status(limit=_WATCHED_TASKS), latest)
                gaps.note(output)
                # On a thread, so that a stalled reader such as `less` cannot hold up a cancel.
                await asyncio.to_thread(printer.print, output)
            printer.finish()
            status = await job.wait()
        finally:
            watching.cancel()
    for line in reporter.new_messages(status, 0) + end_messages(status):
        say(line)
    # A job that failed keeps its own code, and the gaps have been said.
    if status.state == "succeeded":
        gaps.check()
    return exit_code(status)


def _is_piped() -> bool:
    """The next program in a pipeline writes to the terminal too, and a bar would garble its lines."""
    return stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)


async def _handle_signals(job: AsyncJob, signals: asyncio.Queue[int]) -> int:
    """Cancel at the first signal. Return an exit code at a second one, or at one that means leaving."""
    number = await signals.get()
    if number not in _LEAVING_SIGNALS:
        cancelling, first_at = asyncio.create_task(_cancel(job)), time.monotonic()
        try:
            while time.monotonic() - first_at < _SAME_SIGNAL_S:
                number = await signals.get()
        finally:
            cancelling.cancel()
    return 128 + number


async def _cancel(job: AsyncJob) -> None:
    while True:
        try:
            await job.cancel()
        except ClusterError as error:
            say(f"job {job.id} is not cancelled yet: {error} (Ctrl-C again leaves it running)")
            await asyncio.sleep(1)
        else:
            return say(f"cancelling job {job.id} (Ctrl-C again leaves without waiting)")
