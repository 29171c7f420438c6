"""`bidwire shell`: submits a job that is a shell, and attaches to it."""

import signal
from typing import Any

import click

from bidwire.cli.commands.run import run_job
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.job import ShellCommand, job_flags, job_from_flags
from bidwire.cli.following import Manner
from bidwire.jobfile.terminals import as_shell


@click.command(cls=ShellCommand)
@job_flags
@cluster_flags
def shell(url: str | None, credentials: str | None, prefix: str | None, **job: Any) -> None:
    """Open a shell on a node, as a job named `shell` with these flags.

    Ctrl-\\ or a dropped connection leaves it running, and `bidwire attach shell` returns to it. It ends
    once it has had no client and no GPU use for its --idle-timeout, which is 1h unless you give one.

    \b
    Examples:
      bidwire shell --gpu 1
      bidwire shell --image python:3.12 --idle-timeout 8h
    """
    spec = job_from_flags(job, as_shell)
    run_job(spec, None, (url, credentials, prefix), Manner(cancelled_by=(signal.SIGINT,)))
