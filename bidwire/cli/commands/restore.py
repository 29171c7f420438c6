"""`bidwire restore`: bring a cluster back from a backup."""

import shlex
import signal
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from bidwire.cli.display.output import json_flag, local_time, print_result
from bidwire.home.folder import home
from bidwire.up.backup.restore import Restoration, restore_backup
from bidwire_shared.model.units import plural


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@json_flag
def restore(file: Path, as_json: bool) -> None:
    """Make the backup in FILE this machine's cluster, for `bidwire up` to start.

    It overwrites no cluster, and checks the whole file first. It then says what a backup cannot know,
    such as who has been revoked since.

    \b
    Example:
      bidwire restore cluster.backup && bidwire up --detach
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    done = restore_backup(file)
    unknown = list(_unknown(done))
    print_result(
        as_json,
        msgspec.to_builtins(done) | {"cannot_know": unknown},
        f"Restored {plural(done.jobs, 'job')} into {home()}, as of {local_time(done.taken_at)}.",
        "The backup cannot know what happened after that:",
        *(f"- {line}" for line in unknown),
        *(f"Left out {shlex.quote(flag)}, which was for the old machine." for flag in done.dropped_flags),
        "Make sure that the old head is stopped, and start this one with `bidwire up --detach`.",
    )


def _unknown(done: Restoration) -> Iterator[str]:
    names = ", ".join(f"{one.name} ({'admin' if one.admin else one.role})" for one in done.access)
    yield (
        f"Later revocations, renewals and invitations are undone. These have access: {names}."
        " `bidwire revoke` again whoever should not, and invite again whoever is missing."
    )
    yield "Later jobs are gone, and nodes stop their tasks. Later cancels, drains and secrets are undone."
    yield (
        f"Tasks may run again: {plural(len(done.unfinished_jobs), 'job')} had not ended, with"
        f" {plural(done.running_tasks, 'task')} running. Those that still run on their nodes go on."
    )
    yield (
        f"Tokens name {done.address}, and work as they are if this machine answers there. Otherwise start"
        " it with `--listen HOST`, and pass on what `bidwire invite` then prints for each name: clients"
        " `bidwire join` with that, and nodes start again with `bidwire node --join`."
    )
