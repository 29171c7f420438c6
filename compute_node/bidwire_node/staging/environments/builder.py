"""The agent's child that runs uv for one environment, with no more rights than the task has.

A build runs packages' code. So this takes the task's user, and for a confined task makes a sandbox as the
keeper would. It ends, with all that it started, when the agent closes its stdin.
"""

import os
import pwd
import select
import signal
import stat
import subprocess
import sys

import msgspec

from bidwire_node.keeper.processes.spawn import become, cause
from bidwire_node.keeper.processes.tree import LINUX
from bidwire_node.keeper.protocol import StartError
from bidwire_node.keeper.sandbox.spawner import Plan, make_sandbox
from bidwire_node.keeper.view import View
from bidwire_node.staging.environments.activation import IMPORT_PATH

COMMAND = (sys.executable, "-P", "-c", f"import {__name__} as child; child.main()")
# Unlike PYTHONPATH, this comes last, as an editable install does, and no other Python heeds it.
_PATH_HOOK = (
    f"import os, sys; sys.path.extend(filter(None, os.environ.get({IMPORT_PATH!r}, '').split(':')))\n"
)
_LOOK_EVERY_S = 0.02


class Step(msgspec.Struct):
    arguments: list[str]
    env: dict[str, str]


class Order(msgspec.Struct):
    """With a `view`, it runs in a sandbox, which has its temporary folders in `scratch`."""

    uv: str
    steps: list[Step]
    cwd: str
    venv: str
    user: str | None
    view: View | None
    scratch: str


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order)
    try:
        _build(order)
    except StartError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {cause(error)} ({error.filename})")


def _build(order: Order) -> None:
    user = pwd.getpwnam(order.user) if order.user else None
    program, kept = order.uv, []
    if LINUX and (user or order.view):
        # uv lies beside the agent, where the task may be unable to reach it.
        kept = [os.open(program, os.O_RDONLY)]
        program = f"/proc/self/fd/{kept[0]}"
    if order.view:
        make_sandbox(Plan(order.view, (), order.scratch, user))
    elif user:
        become(user)
    os.chdir(order.cwd)
    for step in order.steps:
        uv = subprocess.Popen(
            ["uv", *step.arguments], executable=program, env=step.env, stdin=subprocess.DEVNULL, pass_fds=kept
        )
        while uv.poll() is None:
            if select.select([0], [], [], _LOOK_EVERY_S)[0]:
                os.killpg(0, signal.SIGKILL)
        if uv.returncode:
            sys.exit(1 if uv.returncode > 0 else f"error: uv was killed by signal {-uv.returncode}")
    _finish(order.venv)


def _finish(venv: str) -> None:
    """Its folders become read-only, so that a task cannot install into it by mistake."""
    for python in os.listdir(f"{venv}/lib"):
        if os.path.isdir(site := f"{venv}/lib/{python}/site-packages"):
            with open(f"{site}/_bidwire.pth", "w") as file:
                file.write(_PATH_HOOK)
    for folder, _, _ in os.walk(venv):
        if not folder.endswith("/__pycache__"):
            os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) & ~0o222)
