"""Finds out whether a daemon would start, before the one that runs is stopped."""

import os
import pwd
import subprocess
import sys

from bidwire.up.daemons import Daemon
from bidwire_shared.errors import ClusterError

_TRIAL_S = 180.0


def check_start(
    daemon: Daemon, environment: dict[str, str], account: pwd.struct_passwd | None = None
) -> None:
    """In a process of its own, which has the daemon's environment and loads all of its code."""
    command = [sys.executable, "-P", "-m", "bidwire.cli.trial", daemon.name]
    try:
        trial = subprocess.run(
            command,
            env=environment,
            cwd="/",
            user=account and account.pw_uid,
            group=account and account.pw_gid,
            extra_groups=account and os.getgrouplist(account.pw_name, account.pw_gid),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_S,
            check=False,
        )
        if not trial.returncode:
            return
        lines = trial.stderr.strip().splitlines() or [f"its trial exited with {trial.returncode}"]
        _, said, cause = trial.stderr.rpartition("bidwire: error: ")
        cause = cause.strip() if said else lines[-1]
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise ClusterError(f"{daemon} would not start, so nothing was changed: {cause}", "start_failed")
