"""What `submit` and `rerun` print: the new job's id, or the job itself."""

import contextlib
import json
import re
import sys

import click

from bidwire.cli.display.output import print_result, say, write_bytes
from bidwire.client.async_client import AsyncClient, AsyncJob
from bidwire.jobfile import job_document
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import JobSpec

dry_run_flag = click.option("--dry-run", is_flag=True, help="Only check the job, and print it as a job file.")


async def submit_and_print(client: AsyncClient, spec: JobSpec, as_json: bool) -> None:
    job = await client.submit(spec)
    print_receipt(job, as_json)
    if job.never_fits:
        say(f"job {job.id} stays queued: {job.never_fits}")
    # A wrong time or zone would otherwise show only when the job fails to come.
    if spec.cron or spec.start_at:
        with contextlib.suppress(ClusterError):
            if (status := await job.status(limit=0)).state == "queued" and status.reason:
                say(f"job {job.id} is queued: {status.reason}")


def print_receipt(job: AsyncJob, as_json: bool) -> None:
    print_result(as_json, {"id": job.id, "never_fits": job.never_fits, "no_room": job.no_room}, job.id)
    if job.no_room:
        say(job.no_room)


def print_job_file(spec: JobSpec, on_one_line: bool) -> None:
    """JSON that is YAML too, which has no surrogate pairs and takes no raw control characters."""
    text = json.dumps(job_document(spec), indent=None if on_one_line else 2, ensure_ascii=False)
    text = re.sub("[\x7f-\uffff]", lambda c: c[0] if c[0].isprintable() else f"\\u{ord(c[0]):04x}", text)
    # A job file is UTF-8 in any locale.
    write_bytes(sys.stdout, f"{text}\n".encode())
