"""`bidwire attach`: returns to a job's terminal, or gives it its input."""

from typing import Any

import click

from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.following import Manner, catch_signals, follow_until_signal
from bidwire.cli.session import with_client
from bidwire.client.async_client import AsyncClient, AsyncJob
from bidwire_shared.model.job import ENDED_STATES


@click.command()
@click.argument("job")
@cluster_flags
def attach(job: str, **cluster: Any) -> None:
    """Return to a shell, or to any job with --tty or --stdin, and exit with its code.

    It takes the terminal from any other client. Ctrl-\\ leaves the job running.

    \b
    Example:
      bidwire attach shell
    """

    async def stay(client: AsyncClient) -> int:
        status = await client.status(job, limit=0)
        found = AsyncJob(client, status.id)
        if status.state in ENDED_STATES or not status.spec.takes_input:
            await found.attach()  # The requester's refusal says what to do.
        manner = Manner(cancelled_by=(), is_first_client=False)
        return await follow_until_signal(found, status.spec, catch_signals(), False, manner)

    raise SystemExit(with_client(cluster, stay))
