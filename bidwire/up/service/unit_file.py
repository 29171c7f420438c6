"""The text of a daemon's unit and of its private variables, and which installed unit is whose."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from bidwire.home.folder import home
from bidwire.up.daemons import UP, Daemon
from bidwire.up.last_flags import node_path
from bidwire.up.plan import MARK, plan_path
from bidwire.up.service.systemd import SYSTEM, Unit, own_manager, unit_folder
from bidwire_node.engines.login import is_passed_on
from bidwire_shared.errors import InputError

# These say where programs are. Everyone may read a unit, so any other goes in the private file.
_PUBLIC = ("BIDWIRE_HOME", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "BIDWIRE_NATS_SERVER")
# What the daemons and their builds go by. Without its index, uv would install a public package of that name.
_OF_THE_DAEMONS = re.compile(
    r"(BIDWIRE|AWS|CUDA|NVIDIA|DOCKER|CONTAINERS?|SSL_CERT|UV)_\w+"
    r"|NETRC|GIT_SSH_COMMAND|SSL_CLIENT_CERT|XDG_CONFIG_DIRS",
    re.ASCII,
)
# Those of flags are remembered, a token from --join is kept, and systemd sets those of the account.
_NOT_KEPT = re.compile(
    rf"BIDWIRE_(NODE_\w+|URL|PREFIX|CREDENTIALS|REQUESTER_CONFIG)|{MARK}|HOME|SHELL|TMPDIR"
)


def kept_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that the daemons or their tasks go by. The rest are about that one login."""
    return {name: value for name, value in sorted(environment.items()) if value and _is_kept(name)}


def _is_kept(name: str) -> bool:
    is_used = name in _PUBLIC or _OF_THE_DAEMONS.fullmatch(name) or is_passed_on(name, same_user=True)
    return bool(is_used) and name.isascii() and not _NOT_KEPT.fullmatch(name)


def private_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _PUBLIC}


def environment_text(variables: Mapping[str, str]) -> str:
    escaped = {name: re.sub(r'([\\"$`])', r"\\\1", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def read_environment(path: Path) -> dict[str, str]:
    """What `environment_text` wrote."""
    found = re.findall(r'^(\w+)="((?:[^\\"]|\\.)*)"$', os.fsdecode(path.read_bytes()), re.MULTILINE)
    return {name: re.sub(r"\\(.)", r"\1", value) for name, value in found}


def unit_text(daemon: Daemon, unit: Unit, variables: Mapping[str, str], user: int | None) -> str:
    """`user` is for a system unit that is not to run as root."""
    is_system = unit.manager == SYSTEM
    # On the empty folder beneath a mount that is late, a daemon would start afresh.
    needed = [node_path(daemon.name) if daemon.name else plan_path(home() / "up")]
    if "--no-node" not in daemon.flags:
        needed += [Path(folder, "node") for folder in daemon.flags.get("--state-dir", [])]
    lines = [
        _mark(daemon),
        "[Unit]",
        f"Description=Bidwire {'cluster' if daemon == UP else 'node'}",
        *["Wants=network-online.target", "After=network-online.target remote-fs.target"] * is_system,
        *([] if is_system else _only_this_machine()),
        "# It keeps trying for as long as the network, a mount or the head is not there.",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        *([f"User={user}"] if user else []),
        *(f"Environment={_quoted(f'{name}={variables[name]}')}" for name in _PUBLIC if name in variables),
        f"EnvironmentFile=-{_pattern(unit.environment_path)}",
        *(f"ExecStartPre={_command(['test', '-e', str(path)])}" for path in needed),
        f"ExecStart={_command([*daemon.command, *['--lasting=stderr'] * (daemon == UP)])}",
        f"SyslogIdentifier=bidwire-{daemon.kind}",
        "Restart=always",
        "RestartSec=5",
        "# Tasks outlive a stop of the daemon, and the daemon outlives a task that runs out of memory.",
        "KillMode=process",
        "OOMPolicy=continue",
        "# Tasks move to a scope of their own, where the kernel enforces their memory limits.",
        "Delegate=yes",
        "TasksMax=infinity",
        "LimitNOFILE=65536",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if is_system else 'default'}.target",
    ]
    return "".join(f"{line}\n" for line in lines)


def installed_unit(daemon: Daemon) -> Unit | None:
    for manager in dict.fromkeys((own_manager(), SYSTEM)):
        for name in _names(daemon):
            with contextlib.suppress(OSError), open(unit_folder(manager) / name, "rb") as file:
                if file.readline().rstrip() == _mark(daemon).encode():
                    return Unit(name, manager)
    return None


def unit_for(daemon: Daemon, planned: Collection[Unit]) -> Unit:
    """It has the plain name, unless another home, a unit written by hand or a `planned` one has that."""
    plain, own = (Unit(name, own_manager()) for name in _names(daemon))
    return installed_unit(daemon) or (own if plain in planned or os.path.lexists(plain.path) else plain)


def _only_this_machine() -> list[str]:
    """Either name will do, since some machines change the one or the other at a boot."""
    names = [os.uname().nodename]
    with contextlib.suppress(OSError):
        names += Path("/etc/machine-id").read_text().split()
    return ["# Other machines may share this home folder.", *(f"ConditionHost=|{name}" for name in names)]


def _names(daemon: Daemon) -> tuple[str, str]:
    own = f"bidwire-{daemon.kind}-{_digest(daemon)}.service"
    return f"bidwire-{daemon.kind}.service", own


def _mark(daemon: Daemon) -> str:
    return f"# Written by `bidwire install-service`, which knows it by this line: {_digest(daemon)}"


def _digest(daemon: Daemon) -> str:
    node = daemon.name and node_path(daemon.name).name
    return hashlib.sha256(os.fsencode(f"{home().resolve()}\0{node}")).hexdigest()[:10]


def _command(words: list[str]) -> str:
    """systemd expands variables in the arguments, and not in the program."""
    if re.search(r"""["'\\]""", words[0]):
        raise InputError(f"systemd runs no program with a quote or a backslash in its path: move {words[0]}")
    return " ".join(map(_quoted, [words[0], *(word.replace("$", "$$") for word in words[1:])]))


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'([\\"])', r"\\\1", word).replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\x{ord(match[0]):02x}", escaped) + '"'


def _pattern(path: Path) -> str:
    """This setting takes no quotes, and takes wildcards."""
    return re.sub(r"([\\*?\[])", r"\\\1", str(path)).replace("%", "%%")
