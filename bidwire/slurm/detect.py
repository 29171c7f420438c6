"""Tells a Slurm script from any other command. Every submission asks, so this imports nothing heavy."""

import functools
import os
import re
import stat
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bidwire.jobfile.fields import Settings
    from bidwire.slurm.script_job import ScriptJob

_HEAD_BYTES = 64 * 1024
_IN_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?(?:[ \t]*+(?:#[^\r\n]*+)?[\r\n])*?[ \t]*#SBATCH")
_SHELL = re.compile(rb"(?:\xef\xbb\xbf)?#![^\n]*sh\b")


def script_job(
    words: Sequence[str], settings: Callable[[], "Settings"], warn: Callable[[str], None]
) -> "ScriptJob | None":
    """The job for a command whose first word is a Slurm script. The `settings` override its options."""
    is_given_to_shell = len(words) > 1 and words[0].rpartition("/")[2] in ("sh", "bash", "zsh", "sbatch")
    if not (words and is_script(path := words[is_given_to_shell])):
        return None
    flags = settings()
    if is_given_to_shell or flags.keys() & {"image", "module", "verify"}:
        warn(f"the #SBATCH lines of {path} count only if it is the first word, with no image or verify")
        return None
    from bidwire.slurm.script_job import from_command

    return from_command(words, flags, warn)


def is_script(path: str) -> bool:
    """Whether the file has #SBATCH lines of its own, and not just in the text of a script that it writes."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return False
    return stat.S_ISREG(found.st_mode) and _has_lines(path, found.st_ino, found.st_mtime_ns, found.st_size)


@functools.lru_cache(maxsize=64)
def _has_lines(path: str, *_version: int) -> bool:
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    before, late, _ = head.partition(b"\n#SBATCH")
    is_shells_own = late and _SHELL.match(head) and not re.search(rb"<<|#!", before[5:])
    return bool(is_shells_own or _IN_HEADER.match(head))
