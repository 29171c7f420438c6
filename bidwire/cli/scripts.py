"""What `submit` does with a Slurm script."""

import contextlib
from collections.abc import Mapping
from typing import Any

from bidwire.cli.display.new_job import print_job_file, print_receipt
from bidwire.cli.display.output import say
from bidwire.cli.session import with_client
from bidwire.cli.slurm.stuck import why_stuck
from bidwire.client.async_client import AsyncClient
from bidwire.client.slurm_scripts import cluster_of
from bidwire.slurm.needs import Cluster
from bidwire.slurm.script_job import ScriptJob
from bidwire_shared.errors import ClusterError


def preview_script(script: ScriptJob, flags: Mapping[str, Any], as_json: bool) -> None:
    """It needs no cluster, though partitions and constraints mean more with one."""
    cluster = Cluster()
    with contextlib.suppress(ClusterError):
        cluster = with_client(flags, cluster_of)
    print_job_file(script.preview(cluster), as_json)


def submit_script(script: ScriptJob, flags: Mapping[str, Any], as_json: bool) -> None:
    async def submit(client: AsyncClient) -> None:
        job = await client._submit_script(script)
        print_receipt(job, as_json)
        if cause := await why_stuck(job):
            say(f"job {job.id} stays queued: {cause}")

    with_client(flags, submit)
