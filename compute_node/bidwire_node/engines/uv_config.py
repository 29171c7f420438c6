"""Where the node's uv settings are, which may hold the credentials of its indexes."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_SYSTEM = Path("/etc/uv/uv.toml")


def config_files() -> tuple[Path | None, Path | None]:
    """The user's and the system's, as uv finds them."""
    if named := os.environ.get("UV_CONFIG_FILE"):
        return Path(named), None
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return None, None
    user = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "uv/uv.toml")
    folders = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    system = [*(Path(folder, "uv/uv.toml") for folder in folders if folder), _SYSTEM]
    return user if os.path.isfile(user) else None, next(filter(os.path.isfile, system), None)


def has_login(text: str) -> bool:
    return bool(re.search(r"://[^/\s]+@", text))


def private_paths() -> Iterator[Path]:
    """What a confined task must not see. A hidden file would be an error to the task's own uv."""
    for file in filter(None, config_files()):
        with contextlib.suppress(OSError):
            if has_login(file.read_text(errors="replace")):
                yield file.parent if file.parent.name == "uv" else file
