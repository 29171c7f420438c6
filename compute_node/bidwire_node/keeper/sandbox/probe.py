"""Finds out whether confinement holds on this machine, by running a task that tries to get out."""

import contextlib
import os
import select
from pathlib import Path

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.processes.tree import LINUX, first_mark
from bidwire_node.keeper.protocol import Identity, Probe, Spawn, StartError
from bidwire_node.keeper.sandbox.sandboxes import Sandbox, Sandboxes

_PATIENCE_S = 20.0
# Each is a test for the shell, and what it means if that fails. The decoy is open to every user.
_CHECKS = {
    '! test -e "$DECOY"': "a task could see a file in the node's state folder",
    '! test -e "$SOCKET"': "a task could reach the keeper's socket",
    'test "$PPID" = 0': "a task could see the machine's processes",
    "! test -w /etc/passwd && ! test -w /usr": "a task could change the system's files",
    'test -w "$HOME" && test -w /tmp && test -w /dev/shm': "a task could not write in its own folders",
}
_FIRST_CODE = 10
_SCRIPT = "\n".join(f"{check} || exit {code}" for code, check in enumerate(_CHECKS, _FIRST_CODE))


def probe(order: Probe, sandboxes: Sandboxes, layout: Layout) -> str:
    """Why the node cannot confine, and how to mend that. Empty if it can."""
    if not LINUX:
        return "only Linux has the namespaces for it"
    sandbox, decoy = sandboxes.choose(order.confinement, False), Path(layout.state, "decoy")
    try:
        decoy.touch()
        decoy.chmod(0o644)
        sandboxes.make(sandbox)
        return _run_checks(sandbox, {"DECOY": str(decoy), "SOCKET": layout.socket})
    except StartError as error:
        return f"{error}. {_advice()}"
    except OSError as error:
        return f"cannot make a sandbox: {cause(error)}"
    finally:
        sandboxes.drop(sandbox)
        with contextlib.suppress(OSError):
            decoy.unlink()
            os.rmdir(order.confinement.home)


def _run_checks(sandbox: Sandbox, env: dict[str, str]) -> str:
    env |= {"HOME": sandbox.confinement.home}
    order = Spawn(0, Identity("", 0, 0), ("/bin/sh", "-c", _SCRIPT), env, 0)
    with open(os.devnull, "wb") as nothing:
        sandbox.start(order, "/", first_mark(), [nothing.fileno()] * 2)
    waiting = select.poll()
    waiting.register(sandbox.exits, select.POLLIN)
    waiting.poll(1000 * _PATIENCE_S)
    if not (exits := list(sandbox.take_exits())):
        return "its test task did not end"
    if not (code := os.waitstatus_to_exitcode(exits[0].status)):
        return ""
    found = dict(enumerate(_CHECKS.values(), _FIRST_CODE)).get(code, f"its test task exited with {code}")
    return f"{found}. Check its --shared-path, --allow-path and --state-dir"


def _advice() -> str:
    if os.geteuid() == 0:
        return "Run the node outside a container, where root may make namespaces"
    return (
        "Run the node as root and outside a container, or allow user namespaces"
        " (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0)"
    )
