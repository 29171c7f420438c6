"""The variables that a login on this node would have, without the agent's secrets."""

import contextlib
import os
import pwd
import re
from pathlib import Path

from bidwire_shared.runtime.daemon_log import log

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# PAM gives these to every login, and systemd gives them to no service.
SYSTEM_FILES = ("/etc/environment", "/etc/default/locale", "/etc/locale.conf")
_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export[ \t]+)?([A-Za-z_]\w*)=(["']?)([^\0\n]*?)\2[ \t]*$""", re.M)
# Of the agent's own variables, only those that are known to describe the machine are passed on.
_OF_THE_MACHINE = re.compile(
    r"LANG|LANGUAGE|LC_[A-Z]+|LOCPATH|LOCALE_ARCHIVE|TZ|TZDIR|(?i:(https?|ftp|all|no)_proxy)"
    r"|(LD_|DYLD_|DYLD_FALLBACK_)?LIBRARY_PATH|CPATH|C(PLUS)?_INCLUDE_PATH|PKG_CONFIG_PATH|CMAKE_PREFIX_PATH"
    r"|(CUDA|CUDNN|ROCM|HIP|MPI|JAVA|R)_(HOME|PATH|ROOT)|MKLROOT|GOROOT|NIX_LD(_LIBRARY_PATH)?"
    r"|(NIX_)?SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CAINFO|PIP_CERT"
    r"|(PIP|UV)_(EXTRA_)?INDEX_URL|UV_DEFAULT_INDEX|PIP_TRUSTED_HOST|HF_ENDPOINT"
    r"|MODULEPATH|MODULESHOME|LMOD_(CMD|DIR)|(NCCL|GLOO|UCX|FI|OMPI_MCA|I_MPI)_\w+"
)
_OF_THE_USER = re.compile(
    r"PATH|HOME|SHELL|TMPDIR|SCRATCH|XDG_(CACHE|CONFIG|DATA|STATE)_HOME|(HF|TORCH|CARGO|RUSTUP)_HOME"
    r"|(HF_HUB|HF_DATASETS)_CACHE|(PIP|UV|TRITON)_CACHE_DIR|CONDA_(EXE|ENVS_PATH|PKGS_DIRS)"
    r"|MAMBA_ROOT_PREFIX|PYENV_ROOT|GOPATH|JULIA_DEPOT_PATH|R_LIBS(_USER)?"
)
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|_KEY", re.IGNORECASE)


def login_variables(other: pwd.struct_passwd | None) -> dict[str, str]:
    """`other` is the tasks' account, unless that is the agent's own."""
    return _variables(other, same_user=other is None)


def confined_variables(other: pwd.struct_passwd | None, own_path: bool) -> dict[str, str]:
    """For a colleague's task, which still lacks its HOME. `own_path` gives it the agent's PATH."""
    env = _variables(other, same_user=False) | {"TMPDIR": "/tmp"}
    if own_path and (path := os.environ.get("PATH")):
        env["PATH"] = path.encode(errors="replace").decode()
    return env


def is_passed_on(name: str, same_user: bool) -> bool:
    """Whether tasks may get the agent's variable of this name."""
    is_known = _OF_THE_MACHINE.fullmatch(name) or (same_user and _OF_THE_USER.fullmatch(name))
    return bool(is_known) and not _SECRET_NAME.search(name)


def _variables(other: pwd.struct_passwd | None, same_user: bool) -> dict[str, str]:
    env = {"PATH": _SYSTEM_PATH, "HOME": "/", "SHELL": "/bin/sh", "LANG": "C.UTF-8", "TMPDIR": "/tmp"}
    # A container's uid may have no account.
    env["USER"] = env["LOGNAME"] = os.environ.get("USER") or str(os.geteuid())
    with contextlib.suppress(KeyError):
        account = other or pwd.getpwuid(os.geteuid())
        env["USER"] = env["LOGNAME"] = account.pw_name
        env["HOME"], env["SHELL"] = account.pw_dir, account.pw_shell or env["SHELL"]
    # Programs run commands through it, which a service account's shell refuses.
    if env["SHELL"].endswith(("/nologin", "/false")):
        env["SHELL"] = "/bin/sh"
    env |= _from_system() | _from_agent(same_user)
    # An order is UTF-8, and one stray byte in the agent's PATH must not stop every task.
    return {name: value.encode(errors="replace").decode() for name, value in env.items()}


def _from_system() -> dict[str, str]:
    env = {}
    for path in SYSTEM_FILES:
        with contextlib.suppress(OSError):
            for name, _, value in _ASSIGNMENT.findall(Path(path).read_text(errors="replace")):
                if value and not name.startswith("BIDWIRE_"):
                    env[name] = value
    return env


def _from_agent(same_user: bool) -> dict[str, str]:
    env = {}
    for name, value in os.environ.items():
        if not (value and is_passed_on(name, same_user)):
            continue
        if (
            "@" in value
            and name.upper().endswith(("_PROXY", "_URL", "_INDEX", "_ENDPOINT"))
            and not same_user
        ):
            log.warning(
                "a variable has the agent's login in it, so tasks do not get it: put it in /etc/environment"
                " if they may",
                variable=name,
            )
        else:
            env[name] = value
    return env
