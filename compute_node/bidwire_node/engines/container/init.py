"""How a container's command starts, and gets its variables.

The kernel drops the signals that a container's first process does not handle, and kills all the others when
that one exits. So the command is a child of an init, which outlives a stopped task's processes. It is a
script for the image's own shell, because Podman is often installed without an init program, and those
programs exit with their child.
"""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from bidwire_node.engines.container.images import Image
from bidwire_node.engines.container.stop import INITS_UMASK, STOPPING_SIGNAL
from bidwire_node.keeper.processes.scripts import FIRST_COMMAND
from bidwire_node.keeper.protocol import NODE_FAILED, NOT_FOUND, StartError
from bidwire_shared.model.job import JobSpec

FOLDER = "/.bidwire"
# These want to be the first process themselves.
_INITS = frozenset({"init", "systemd", "s6-svscan", "tini", "tini-static", "dumb-init", "catatonit"})
# Both runtimes refuse a line of over 64 KiB in a file of variables.
_MAX_LINE_BYTES = 60_000

# Executes its arguments. A script runs by its #! line also without its executable bit.
_RUN = """case $1 in */*) ;; *) command -v "$1" >/dev/null || [ ! -f "$1" ] || bidwire_here=./ ;; esac
case $bidwire_here$1 in */*)
  if [ -f "$1" ] && { [ "$bidwire_here" ] || [ ! -x "$1" ]; }; then
    IFS= read -r bidwire_line <"$1"
    case $bidwire_line in '#!'*) set -f; set -- ${bidwire_line#??} "$@" ;; esac
  fi ;;
esac
exec "$@"
"""
_INIT = r"""
start() {
  # In the background INT and QUIT are ignored. Bash can undo that, and else GNU's env.
  trap - INT QUIT
  if /usr/bin/env --default-signal=INT,QUIT /bin/sh -c :; then
    set -- /usr/bin/env --default-signal=INT,QUIT /bin/sh %(folder)s/run "$@"
  fi
  exec 2>&%(stderr)d 3>&-
  . %(folder)s/run
}
# Or this shell would add the likes of "Killed" to the task's output.
exec 3>&2 2>/dev/null
for bidwire_signal in TERM INT HUP QUIT USR1 USR2 ALRM ABRT WINCH; do
  trap "woken=1 bidwire_sent=$bidwire_signal; kill -$bidwire_signal \$!" $bidwire_signal
done
trap 'woken=1 bidwire_stopping=1' %(stopping)s
%(run)s
if [ "$bidwire_sent" = TERM ] && [ ! "$bidwire_stopping" ]; then bidwire_stopping=1; kill -TERM -1; fi
umask %(umask)s
while [ "$bidwire_stopping" ] && kill -0 -1; do /bin/sleep 0.1 || /bin/sleep 1; done
exit $code
"""
# Only in `wait` can a shell pass on a signal from outside, such as that of `docker stop`.
_RUN_IN_BACKGROUND = """start "$@" &
while woken=; wait $!; code=$?; [ "$woken" ] && [ $code -gt 128 ]; do :; done"""
# Some shells make a command in the background ignore INT and QUIT for good, and all take its input away.
_RUN_IN_FOREGROUND = '(start "$@"); code=$?'


class Start(NamedTuple):
    """`arguments` follow the image. `mounts` are by their targets.

    `exec_prefix` gives a further command the variables that only the init could set.
    """

    flags: list[str]
    arguments: tuple[str, ...]
    mounts: dict[str, Path]
    has_init: bool
    exec_prefix: tuple[str, ...] = ()


def make_start(
    spec: JobSpec, argv: tuple[str, ...], env: dict[str, str], image: Image, private: Path
) -> Start:
    """Also makes the files that it names. Blocks."""
    files = {}
    if spec.has_own_interpreter:
        files["script"], argv = spec.command[0], (f"{FOLDER}/script",)
    elif spec.shell and image.contents.has_shell:
        argv = (*argv[:-1], _with_first_command_runnable(argv[-1]))
    if spec.entrypoint or spec.shell:
        command = spec.entrypoint + argv
    else:
        command = image.entrypoint + (argv or image.command)
    if not command:
        raise StartError(NOT_FOUND, "the image has no command of its own: give the job one")
    # Others could read a command line, and in the client's own environment a value could act on it.
    plain = {name: value for name, value in env.items() if _fits_a_line(name, value)}
    awkward = {name: value for name, value in env.items() if name not in plain}
    env_file = private / "env"
    env_file.write_text("".join(f"{name}={value}\n" for name, value in plain.items()), encoding="utf-8")
    if has_init := image.contents.has_shell and bool(awkward or spec.shell or _suits_init(command, image)):
        run = (
            _RUN_IN_FOREGROUND
            if spec.stop_signal in ("INT", "QUIT") or spec.takes_input
            else _RUN_IN_BACKGROUND
        )
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in awkward.items())
        # The streams are merged here, since a runtime keeps no order between them.
        stderr = 1 if spec.merge_output else 3
        marks = {"stopping": STOPPING_SIGNAL, "umask": INITS_UMASK}
        init = _INIT % {"run": run, "stderr": stderr, "folder": FOLDER, **marks}
        files |= {"init": exports + init, "run": _RUN}
        if awkward:
            # One that is empty there is a secret, and the caller is not its owner.
            lines = (
                f'[ "${{{name}-unset}}" ] && export {name}={shlex.quote(its)}\n'
                for name, its in awkward.items()
            )
            files["exec"] = "".join(lines) + 'exec "$@"\n'
        command = ("/bin/sh", f"{FOLDER}/init", *command)
    elif awkward:
        raise StartError(
            NODE_FAILED,
            f"the variable {min(awkward)} has a line break or is very long, which takes an image with"
            " /bin/sh: encode it, or pass it as an input",
        )
    flags = [f"--env-file={env_file}", f"--entrypoint={command[0]}"]
    mounts = {FOLDER: _write(private / "start", files)} if files else {}
    return Start(flags, command[1:], mounts, has_init, ("/bin/sh", f"{FOLDER}/exec") if awkward else ())


def _with_first_command_runnable(script: str) -> str:
    """A job file's `command: ./train.py --fast` is for a shell, which would want the executable bit."""
    found = FIRST_COMMAND.match(script)
    # Any other word may be the shell's own, such as `test` or `.`.
    if not found or not re.search(r"\w\.|/", found[1]):
        return script
    return f"{script[: found.start(1)]}/bin/sh {FOLDER}/run {script[found.start(1) :]}"


def _fits_a_line(name: str, value: str) -> bool:
    return "\n" not in value and "\r" not in value and len(f"{name}={value}".encode()) < _MAX_LINE_BYTES


def _suits_init(command: tuple[str, ...], image: Image) -> bool:
    # A shell may drop a variable with a name such as discovery.type.
    return os.path.basename(command[0]) not in _INITS and all(map(str.isidentifier, image.env))


def _write(folder: Path, files: dict[str, str]) -> Path:
    """The image may run as any user. On the node, the folder above keeps them all out."""
    folder.mkdir()
    folder.chmod(0o755)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
        (folder / name).chmod(0o755)
    return folder
