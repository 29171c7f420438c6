"""Writes the commands that a script finds on its PATH: srun and the rest, and a stand-in for `module`."""

from __future__ import annotations

import os
import shlex
import sys

from . import layout
from .layout import own_file, write_own_file

_NO_MODULES = """#!/bin/sh
echo "bidwire: this node has no environment modules, so this changes nothing: ${0##*/} $*" >&2
"""
# Bash reads this after the profile of `#!/bin/bash -l`, which may have replaced the PATH.
_BASH_ENV = """case ":$PATH:" in *:{first}:*) ;; *) PATH={first}:$PATH:{last} ;; esac
if ! declare -F module >/dev/null && [ -r "${{MODULESHOME-}}/init/bash" ]; then . "$MODULESHOME/init/bash"; fi
"""


def write_commands(earlier_bash_env: str) -> None:
    start = shlex.join([sys.executable, "-I", "-S", layout.runtime_path()])
    files = {f"bin/{name}": f'#!/bin/sh\nexec {start} {name} "$@"\n' for name in layout.COMMANDS}
    files["last/module"] = files["last/ml"] = _NO_MODULES
    files["bash-env"] = _BASH_ENV.format(
        first=shlex.quote(own_file("bin")), last=shlex.quote(own_file("last"))
    )
    if earlier_bash_env not in ("", own_file("bash-env")):
        files["bash-env"] = (
            "if [ -r {0} ]; then . {0}; fi\n".format(shlex.quote(earlier_bash_env)) + files["bash-env"]
        )
    for name, text in files.items():
        write_own_file(name, os.fsencode(text))
