"""`bidwire submit`: queues a job and prints its id."""

from typing import Any

import click

from bidwire.cli.display.new_job import dry_run_flag, print_job_file, submit_and_print
from bidwire.cli.display.output import json_flag
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.job import JobCommand, job_flags, job_from_flags, script_from_flags
from bidwire.cli.session import with_client


@click.command(cls=JobCommand)
@job_flags
@dry_run_flag
@json_flag
@cluster_flags
def submit(dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Queue a job and print its id. A script's #SBATCH lines are read as sbatch does.

    \b
    Examples:
      bidwire submit --gpu 1 --upload . --checkpoint ckpt -- python train.py
      bidwire submit --each-line files.txt --max-running 4 -- gzip {{item}}
      bidwire submit -f job.yaml --dry-run
      bidwire submit slurm-job.sh data.csv
    """
    if script := script_from_flags(flags):
        from bidwire.cli.scripts import preview_script, submit_script

        return (preview_script if dry_run else submit_script)(script, flags, as_json)
    spec = job_from_flags(flags)
    if dry_run:
        return print_job_file(spec, as_json)
    return with_client(flags, lambda client: submit_and_print(client, spec, as_json))
