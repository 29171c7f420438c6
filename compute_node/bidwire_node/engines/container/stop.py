"""The program that stops a container's task: `CLIENT NAME SIGNAL GRACE_S HAS_INIT`. The keeper runs it.

It follows the rule for a plain process, but looks and signals through a shell in the container. From outside,
an agent that is not root could do neither to a container of Docker's.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from typing import IO

from bidwire_node.keeper import end_marks
from bidwire_node.keeper.processes.stop_rule import Process, Stopping

# Tells the init that the task is being stopped. No runtime passes it on by accident.
STOPPING_SIGNAL = "URG"
# Marks, from their birth, the sleeps with which the init waits for the others. Were they taken for the
# task's, this program and the init could wait for each other until the grace is over.
INITS_UMASK = "0776"
_EVERY_S = 0.1
# For a container that was stopped while its client was still starting it.
_START_S = 30.0
_END = "end of the table"
# The lists are expanded before the programs start, which are therefore not on them.
_PRINT_TABLE = f"""set -- /proc/[0-9]*/fd/[012]; echo "self $$"; ls -l "$@"
set -- /proc/[0-9]*/status /proc/[0-9]*/cmdline
for file in /proc/[0-9]*/fd/255; do [ -f $file ] && set -- "$@" $file; done
echo; head -c 65536 "$@"; echo; echo '{_END}'
"""
_PREAMBLE = f"export PATH=/usr/bin:/bin LC_ALL=C QUOTING_STYLE=literal; kill -{STOPPING_SIGNAL} 1\n"


def parse_table(text: str) -> list[Process]:
    """The live processes, without the init, its sleeps and the shell that printed `text`."""
    links, *parts = re.split(r"\n==> /proc/(\d+)/(\S+) <==\n", text)
    files: dict[str, dict[str, str]] = defaultdict(dict)
    for pid, name, content in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        files[pid][name] = content
    for pid, name, target in re.findall(r" /proc/(\d+)/(fd/\d) -> (.*)", links):
        files[pid][name] = target
    others, processes = ("1", *re.findall(r"^self (\d+)", links)), []
    for pid, own in files.items():
        status = dict(re.findall(r"^(\w+):\s*(\S*)", own.get("status", ""), re.MULTILINE))
        # One whose first thread has exited looks like a zombie while the others run on.
        if pid in others or "SigCgt" not in status or (status["State"], status["Threads"]) == ("Z", "1"):
            continue
        if status.get("Umask") == INITS_UMASK:
            continue
        argv = tuple(own.get("cmdline", "").split("\0")[:-1] or [status["Name"]])
        stdin, stdout, stderr, script = (own.get(f"fd/{number}", "") for number in (0, 1, 2, 255))
        caught, ignored = int(status["SigCgt"], 16), int(status["SigIgn"], 16)
        processes.append(
            Process(int(pid), int(status["PPid"]), argv, stdin, stdout, stderr, caught, ignored, script)
        )
    return processes


def _table(orders: IO[bytes], answers: IO[bytes], first: str) -> list[Process] | None:
    """After running `first`. None once the shell is gone."""
    orders.write(f"{first}{_PRINT_TABLE}".encode())
    orders.flush()
    lines: list[bytes] = []
    for line in answers:
        if line == f"{_END}\n".encode():
            return parse_table(b"".join(lines).decode(errors="replace"))
        lines.append(line)
    return None


def _stop_tree(client: str, name: str, stopping: Stopping) -> bool:
    """Whether it saw the task's processes. It returns when they are gone."""
    seen, first, pipe = False, _PREAMBLE, subprocess.PIPE
    argv = (client, "exec", "--interactive", name, "/bin/sh")
    with (
        contextlib.suppress(BrokenPipeError),
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as shell,
    ):
        assert shell.stdin and shell.stdout
        while processes := _table(shell.stdin, shell.stdout, first):
            signals = stopping.step(processes, time.monotonic())
            if stopping.is_handled:
                end_marks.mark(os.environ.get(end_marks.VARIABLE, ""), "handled")
            seen, first = True, "".join(f"kill -{number:d} {pid}\n" for pid, number in signals)
            if not signals:
                time.sleep(_EVERY_S)
    return seen


def main(client: str, name: str, signal_name: str, grace_s: str, has_init: str) -> None:
    stopping = Stopping(signal.Signals[f"SIG{signal_name}"], float(grace_s))

    def ask(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([client, *arguments, name], capture_output=True, check=False)

    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        state = ask("container", "inspect", "--format={{.State.Status}}").stdout.strip()
        if state in (b"exited", b"stopped", b"dead"):
            return
        if state == b"running":
            if not (has_init and signal_name != "KILL" and _stop_tree(client, name, stopping)):
                # The first process is the command itself, or an init that passes the signal on.
                ask("kill", f"--signal={signal_name}")
            return
        time.sleep(_EVERY_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
