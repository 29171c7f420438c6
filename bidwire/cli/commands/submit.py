"""`bidwire submit`: queues a job and prints its id."""

import json
import re
import sys
from typing import Any

import click

from bidwire.cli.display.output import json_flag, print_result, say, write_bytes
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.job import job_flags, job_from_flags
from bidwire.cli.session import with_client
from bidwire.jobfile import job_document
from bidwire_shared.model.job import JobSpec


@click.command()
@job_flags
@click.option("--dry-run", is_flag=True, help="Check the job and print it as a job file. Needs no cluster.")
@json_flag
@cluster_flags
def submit(dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Queue a job and print its id.

    \b
    Examples:
      bidwire submit --name sweep --count 100 -- python train.py
      bidwire submit --each-line files.txt --max-running 4 -- gzip {{item}}
      bidwire submit -f job.yaml --dry-run
    """
    spec = job_from_flags(flags)
    if dry_run:
        # A job file is UTF-8 in any locale.
        write_bytes(sys.stdout, f"{_as_file(spec, indent=None if as_json else 2)}\n".encode())
        return
    job = with_client(flags, lambda client: client.submit(spec))
    print_result(as_json, {"id": job.id, "never_fits": job.never_fits, "no_room": job.no_room}, job.id)
    if job.no_room:
        say(job.no_room)
    if job.never_fits:
        say(f"job {job.id} stays queued: {job.never_fits}")


def _as_file(spec: JobSpec, indent: int | None) -> str:
    """JSON that is YAML too, which has no surrogate pairs and takes no raw control characters."""
    text = json.dumps(job_document(spec), indent=indent, ensure_ascii=False)
    return re.sub("[\x7f-\uffff]", lambda c: c[0] if c[0].isprintable() else f"\\u{ord(c[0]):04x}", text)
