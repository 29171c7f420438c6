"""Lets `restart` and `install-service` find a `bidwire node`, and see when it serves."""

import contextlib
import os
import secrets
from pathlib import Path

from bidwire.home import tokens
from bidwire.home.folder import private_folder
from bidwire.up.last_flags import NO_FLAGS, node_path, read_flags
from bidwire.up.restart_request import restart_if_requested
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.locks import try_lock


def node_pid_file(name: str) -> Path:
    """Locked while the node runs. It has the pid, and a word that is new at each start."""
    return node_path(name).with_suffix(".pid")


def beside_token(name: str) -> dict[str, str]:
    """A token in the environment displaces the remembered address, so a restart must give that again."""
    flags = (read_flags(node_path(name)) or NO_FLAGS).flags
    return {
        f"BIDWIRE_{word.upper()}": value for word in ("url", "prefix") for value in flags.get(f"--{word}", [])
    }


class RunningNode:
    """Make it before the node drops its token from the environment, since a restart needs that again."""

    def __init__(self, keeps_token: bool) -> None:
        self._token = None if keeps_token else os.environ.get(tokens.VARIABLE)
        self._name: str | None = None

    def serves(self, name: str) -> None:
        path = node_pid_file(name)
        with contextlib.suppress(OSError, ClusterError):  # A full disk must not stop the node.
            private_folder(path.parent)
            draft = path.with_suffix(".pid.new")
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try_lock(descriptor)
            os.write(descriptor, f"{os.getpid()} {secrets.token_hex(8)}\n".encode())
            draft.replace(path)
            self._name = name

    def restart_if_requested(self) -> None:
        if name := self._name:
            token = {tokens.VARIABLE: self._token, **beside_token(name)} if self._token else {}
            restart_if_requested(node_pid_file(name), os.environ | token)
