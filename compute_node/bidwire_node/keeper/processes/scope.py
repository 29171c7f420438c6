"""Moves the keeper out of its agent's systemd service, into a scope of its own.

systemd starts an agent in the service's cgroup. Once that has children with memory limits, it either cannot,
or clears their limits. In a scope the tasks are out of the way of whatever happens to the service.
"""

import contextlib
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

PREFIX = "bidwire-keeper-"
_PATIENCE_S = 10.0
# What systemd sends to the whole scope at a shutdown. Tasks ignore it, so the keeper ends them and reports
# them lost. After a SIGTERM of their own they would pass for failed, or even for succeeded.
_STOP_SIGNAL = signal.SIGURG
# The scope stops before these do, for the same reason.
_NEEDED_BY_TASKS = ("docker.service", "containerd.service", "network.target", "remote-fs.target")
# A unit with `DelegateSubgroup` starts its agent one level down.
_SERVICE = re.compile(r"^0::(.*?)/([^/\n]+\.slice)/([^/\n]+\.service)(?:/bidwire-daemons)?$", re.MULTILINE)


class Service(NamedTuple):
    """`manager` is systemd's flag for the one that runs it."""

    name: str
    slice: str
    manager: str


def find_service(memberships: str) -> Service | None:
    """From the text of /proc/self/cgroup."""
    if not (match := _SERVICE.search(memberships)):
        return None
    return Service(match[3], match[2], "--user" if "/user@" in match[1] else "--system")


def leave_service() -> None:
    """Does nothing unless the service has `Delegate=yes`: otherwise it may be meant to confine the tasks."""
    try:
        before = _memberships()
    except OSError:
        return
    service = find_service(before)
    # Only root may add a unit to the system.
    if not service or (service.manager == "--system" and os.geteuid() != 0):
        return
    import subprocess

    def call(program: str, *arguments: str) -> str:
        command = [program, service.manager, *arguments]
        return subprocess.check_output(command, text=True, timeout=_PATIENCE_S).strip()

    try:
        if call("systemctl", "show", "--value", "--property=Delegate", "--", service.name) != "yes":
            return
        signal.signal(_STOP_SIGNAL, lambda *_: signal.raise_signal(signal.SIGTERM))
        call("busctl", "call", "--", *_request(service))
    except (OSError, subprocess.SubprocessError) as error:
        with contextlib.suppress(OSError):
            print(f"the keeper stays in {service.name}, and watches memory: {error}", file=sys.stderr)
        return
    # systemd answers before it has moved the process.
    deadline = time.monotonic() + _PATIENCE_S
    while _memberships() == before and time.monotonic() < deadline:
        time.sleep(0.005)


def _request(service: Service) -> list[str]:
    properties = [
        ("Description", "s", f"Bidwire tasks of {service.name}"),
        ("PIDs", "au", "1", str(os.getpid())),
        ("Slice", "s", service.slice),
        ("Delegate", "b", "true"),
        ("TasksMax", "t", str(2**64 - 1)),
        ("KillSignal", "i", str(_STOP_SIGNAL.value)),
        ("After", "as", str(len(_NEEDED_BY_TASKS)), *_NEEDED_BY_TASKS),
        ("CollectMode", "s", "inactive-or-failed"),
    ]
    # A killed keeper's scope lasts as long as its tasks do, so the name cannot be used again.
    name = f"{PREFIX}{os.urandom(4).hex()}.scope"
    return [
        *("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"),
        *("StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", str(len(properties))),
        *(word for words in properties for word in words),
        "0",
    ]


def _memberships() -> str:
    return os.fsdecode(Path("/proc/self/cgroup").read_bytes())
