"""Where each task's $BIDWIRE_METRICS is. The agent reads them.

Usually it is in the keeper's private folder, and does not exist until the task writes to it. A task that
cannot reach that folder gets a file elsewhere, which is brought there when the task ends.
"""

import contextlib
import os
import pwd
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.keeper.disk.folders import closed_folder, outside_name
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Entry, Intent
from bidwire_node.keeper.protocol import Exited, Spawn
from bidwire_node.keeper.sandbox.sandboxes import Sandbox

VARIABLE = "BIDWIRE_METRICS"


def elsewhere(
    layout: Layout, order: Spawn, user: pwd.struct_passwd | None, sandbox: Sandbox | None
) -> str | None:
    if VARIABLE not in order.env:
        return None
    if sandbox:
        return f"{sandbox.work}/{order.seq}.metrics"
    is_closed = user and closed_folder(Path(layout.state), user)
    return outside_name() if is_closed else f"{layout.work}/{order.seq}.metrics"


def make(path: str, order: Spawn, user: pwd.struct_passwd | None) -> Spawn:
    """Returns the order with the new path, also where the job's variables refer to it."""
    if user:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.fchown(file, user.pw_uid, user.pw_gid)
        finally:
            os.close(file)
    usual = order.env[VARIABLE]
    return replace(order, env={name: value.replace(usual, path) for name, value in order.env.items()})


def keep(layout: Layout, intent: Intent) -> str:
    """Where an ended task's file is now. Empty if it has none."""
    usual = layout.metrics_file(intent.seq)
    if not intent.metrics_file:
        return usual if os.access(usual, os.F_OK) else ""
    try:
        if not os.lstat(intent.metrics_file).st_size:
            os.unlink(intent.metrics_file)
            return ""
    except OSError:
        return ""
    try:
        os.rename(intent.metrics_file, usual)
    except OSError:  # It is on another file system.
        return intent.metrics_file
    return usual


def remove(layout: Layout, intent: Intent, exited: Exited) -> None:
    if exited.metrics_file or exited.started_at is None:
        with contextlib.suppress(OSError):
            os.unlink(exited.metrics_file or intent.metrics_file or layout.metrics_file(intent.seq))


def sweep(layout: Layout, entries: Mapping[int, Entry]) -> None:
    for name in set(os.listdir(layout.metrics)).difference(map(str, entries)):
        with contextlib.suppress(OSError):
            os.unlink(f"{layout.metrics}/{name}")
