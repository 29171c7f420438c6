"""`bidwire storage`: shows who and what holds the cluster's store."""

import click

from bidwire.cli.display.output import print_fields, print_json, print_lines, print_table
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import format_size
from bidwire_shared.protocol.admin_views import JobStorage, OwnerStorage

_SIZES = ("UNFETCHED", "FETCHED", "UPLOADS", "LOGS")


@click.command()
@client_command
async def storage(client: AsyncClient, as_json: bool) -> None:
    """Show how much of the store each owner holds, and the largest jobs.

    UNFETCHED results stay until their owner runs `bidwire get` or `rm --force`. FETCHED ones, and uploads
    that no unfinished job uses, go when their room is needed.

    \b
    Example:
      bidwire storage
    """
    found = await client.storage()
    if as_json:
        print_json(found)
        return
    print_fields({"used": format_size(found.used_bytes), "free": format_size(found.free_bytes)})
    if found.owners:
        print_lines("")
        print_table(["OWNER", *_SIZES], ([each.owner, *_sizes(each)] for each in found.owners))
    if found.jobs:
        print_lines("")
        rows = ([job.id, job.name, job.owner, job.state, *_sizes(job)] for job in found.jobs)
        print_table(["JOB", "NAME", "OWNER", "STATE", *_SIZES], rows)


def _sizes(held: OwnerStorage | JobStorage) -> list[str]:
    sizes = held.unfetched_bytes, held.fetched_bytes, held.upload_bytes, held.log_bytes
    return [format_size(size) if size else "" for size in sizes]
