"""Stays with a job: shows its output and progress, and cancels or leaves it at a signal."""

import asyncio
import contextlib
import os
import signal
import stat
import sys
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

from bidwire.cli.display.job_messages import (
    JobReporter,
    end_messages,
    exit_code,
    task_progress,
)
from bidwire.cli.display.output import discard_stdout, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.display.task_output import (
    Gaps,
    TaskPrinter,
    has_several_ranks,
    has_several_tasks,
)
from bidwire.cli.giving_up import Patience
from bidwire.cli.interruption import Left
from bidwire.cli.streaming import give_input, use_terminal
from bidwire.client.async_client import AsyncJob
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import format_duration
from bidwire_shared.protocol.views import JobStatus

_WATCHED_TASKS = 16
_REPORT_PAUSE_S = 0.1
# A wrapper such as `timeout` can deliver one signal twice.
_SAME_SIGNAL_S = 0.5


class Manner(NamedTuple):
    """How a command stays with its job. Any signal that it is not `cancelled_by` leaves the job running."""

    tag_lines: bool = False
    cancelled_by: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)
    is_first_client: bool = True


async def until_first(*tasks: asyncio.Task[Any]) -> None:
    """Wait for one to end, and then for the others to be cancelled."""
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def catch_signals() -> asyncio.Queue[int]:
    """Signals wait in a queue, so that none can cut short a submission or a cluster's clean-up."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    caught = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        caught.append(signal.SIGHUP)
    for number in caught:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def follow_until_signal(
    job: AsyncJob, spec: JobSpec, signals: asyncio.Queue[int], temporary: bool, manner: Manner
) -> int:
    """Stay until the job has ended, or the user has left."""
    following = asyncio.create_task(_follow(job, spec, manner, temporary))
    signalled = asyncio.create_task(_handle_signals(job, signals, manner))
    try:
        await until_first(following, signalled)
        if not following.cancelled():
            return following.result()
        if signalled.result() - 128 not in manner.cancelled_by or not temporary:
            await _leave(job, spec, signals, temporary)
        return signalled.result()
    except Left:
        await _leave(job, spec, signals, temporary)
        return 128 + signal.SIGQUIT
    except OSError as error:  # The output cannot be written, which is no reason to lose the work.
        await _leave(job, spec, signals, temporary)
        if isinstance(error, BrokenPipeError):
            raise
        discard_stdout()
        again = "" if temporary else f": `bidwire logs {job.id} -f` prints it again"
        raise ClusterError(f"cannot write the job's output ({error.strerror}){again}", "system") from None


async def _leave(job: AsyncJob, spec: JobSpec, signals: asyncio.Queue[int], temporary: bool) -> None:
    if not temporary:
        hint = f"`bidwire attach {job.id}` returns to it" if spec.tty else f"see `bidwire status {job.id}`"
        return say(f"leaving job {job.id} to the cluster: {hint}")
    # The cluster is about to go, so the tasks get their stop signal and their grace now.
    await job.cancel()
    return await until_first(
        asyncio.create_task(job.wait()), asyncio.create_task(_next_signal_of_user(signals))
    )


async def _next_signal_of_user(signals: asyncio.Queue[int]) -> None:
    """A terminal that closes may hang up more than once."""
    while await signals.get() == signal.SIGHUP:
        pass


async def _follow(job: AsyncJob, spec: JobSpec, manner: Manner, temporary: bool) -> int:
    reporter, started = JobReporter(job.never_fits), time.monotonic()
    several, patience = has_several_tasks(spec), Patience(temporary)
    with_bar = several and not spec.keeps_running and not _is_piped()

    def report(status: JobStatus, printing: int = 0) -> None:
        for line in reporter.new_messages(status, time.monotonic() - started, printing):
            say(line)

    async def watch() -> None:
        # The output's reader meets the same trouble, and reports it.
        with contextlib.suppress(ClusterError, InputError):
            async for status in job.watch(limit=_WATCHED_TASKS):
                if manner.is_first_client and patience.is_spent(status, time.monotonic()):
                    await _give_up(job, status, temporary)
                    return
                report(status)
                if with_bar:
                    progress_bar.show(*task_progress([status], started))
                await asyncio.sleep(_REPORT_PAUSE_S)

    async def attached() -> None:
        """From here on the terminal is the task's."""
        if not watching.done():
            watching.cancel()
            with contextlib.suppress(ClusterError):
                report(await job.status(limit=_WATCHED_TASKS))
            if os.isatty(0) and not temporary:
                say(_how_to_leave(spec))

    async def print_logs() -> None:
        latest = 0
        async for output in job.logs(attempt="accepted" if spec.verify else None, follow=True):
            # Where an attempt runs is said before what it prints, however quick it is.
            if output.attempt > latest:
                latest = output.attempt
                with contextlib.suppress(ClusterError):
                    report(await job.status(limit=_WATCHED_TASKS), latest)
            gaps.note(output)
            # On a thread, so that a stalled reader such as `less` cannot hold up a cancel.
            await asyncio.to_thread(printer.print, output)

    printer, gaps = TaskPrinter(several, manner.tag_lines, has_several_ranks(spec)), Gaps()
    with progress_bar, printer.live(lambda tasks: job.status(tasks=tasks)):
        watching = asyncio.create_task(watch())
        try:
            if spec.stdin and not spec.tty:
                await _beside_input(job, print_logs(), manner)
            # The output of a task that ended before we could attach is in its log.
            elif not (spec.tty and await use_terminal(job, attached, manner.is_first_client)):
                await print_logs()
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


async def _give_up(job: AsyncJob, status: JobStatus, temporary: bool) -> None:
    hint = "" if temporary else ". With --queue-timeout, or from `bidwire submit`, it waits for one that will"
    say(f"giving up on job {job.id}, since {status.reason}{hint}")
    await job.cancel()


async def _beside_input(job: AsyncJob, printing: Coroutine[Any, Any, None], manner: Manner) -> None:
    """A task that cannot have its whole input is of no use."""
    printed = asyncio.create_task(printing)
    giving = asyncio.create_task(give_input(job))
    try:
        await asyncio.wait([printed, giving], return_when=asyncio.FIRST_COMPLETED)
        if giving.done() and giving.exception() and manner.is_first_client:
            with contextlib.suppress(BidwireError):
                await job.cancel()
        if giving.done():
            giving.result()
        await printed
    finally:
        printed.cancel()
        giving.cancel()
        await asyncio.wait([printed, giving])


def _how_to_leave(spec: JobSpec) -> str:
    if not spec.idle_timeout_s:
        return "Ctrl-\\ leaves it running"
    idle = format_duration(spec.idle_timeout_s)
    return f"Ctrl-\\ leaves it running, until it has had no client and no GPU use for {idle}"


def _is_piped() -> bool:
    """The next program in a pipeline writes to the terminal too, and a bar would garble its lines."""
    return stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)


async def _handle_signals(job: AsyncJob, signals: asyncio.Queue[int], manner: Manner) -> int:
    """Cancel at the first signal. Return an exit code at a second one, or at one that means leaving."""
    number = await signals.get()
    if number in manner.cancelled_by:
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
