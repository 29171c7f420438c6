"""sbatch: submits a script, and prints the job's number."""

import os
import sys

from bidwire.cli.slurm.session import show, tell, with_client
from bidwire.cli.slurm.stuck import why_stuck
from bidwire.client.async_client import AsyncClient
from bidwire.client.slurm_scripts import cluster_of
from bidwire.slurm.runtime.arguments import by_name
from bidwire.slurm.runtime.numbers import number_of
from bidwire.slurm.runtime.options import SBATCH
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.script import Script, read_script
from bidwire.slurm.script_job import ScriptJob
from bidwire_shared.model.job import MAX_TASKS

USAGE = "sbatch [OPTIONS] [SCRIPT [ARG]...]"
GRAMMAR = SBATCH


def main(arguments: list[str]) -> int:
    given, words = SBATCH.read_argv(arguments)
    if wrapped := by_name(given).get("wrap"):
        if words:
            raise Refusal(
                f"--wrap takes the whole command, so {words[0]!r} is left over: put it all in quotes"
            )
        script = Script(os.fsencode(f"#!/bin/sh\n: --wrap\n{wrapped.value}\n"), "wrap")
    elif words[:1] == [":"]:
        raise Refusal("a job's nodes are all alike: submit a job for each part")
    else:
        script = read_script(_found(words[0]) if words else None)
    notes: list[str] = []
    job = ScriptJob(script, words[1:], given, {}, notes.append)
    return with_client(lambda client: _submit(client, job, notes))


def _found(name: str) -> str:
    """A bare name that is not in this folder is looked for on the PATH."""
    places = (os.path.join(folder, name) for folder in os.get_exec_path())
    return name if "/" in name or os.path.exists(name) else next(filter(os.path.isfile, places), name)


async def _submit(client: AsyncClient, job: ScriptJob, notes: list[str]) -> int:
    if "test-only" in job.options:
        job.preview(await cluster_of(client))
        for note in [*notes, "the job is valid, and was not submitted"]:
            tell("sbatch", note)
        return 0
    handle = await client._submit_script(job)
    number, is_parsed = number_of(handle.id), "parsable" in job.options
    if is_parsed or "quiet" not in job.options:
        show([str(number) if is_parsed else f"Submitted batch job {number}"])
    # Some tools read both streams as one, and take all of it for the id.
    if "quiet" not in job.options and (sys.stderr.isatty() or not (is_parsed and os.path.sameopenfile(1, 2))):
        if cause := await why_stuck(handle):
            notes.append(f"the job stays queued: {cause}")
        for note in notes:
            tell("sbatch", note)
    if "wait" not in job.options:
        return 0
    await handle.wait()
    status = await handle.status(limit=MAX_TASKS)
    codes = [task.attempts[-1].exit_code or 0 for task in status.tasks if task.attempts]
    return 0 if status.state == "succeeded" else max([1, *codes])
