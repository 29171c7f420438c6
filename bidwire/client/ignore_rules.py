"""Says what an upload leaves out: `.git`, and what `.gitignore` files name and git does not track."""

import contextlib
import os
import re
import subprocess
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec


class _Rule(NamedTuple):
    """Matches a path itself, as in git. pathspec alone also matches all that lies below, and errs on `!`.

    `depth` is how many parts an anchored pattern has: 0 if it is not anchored, and None with a `**`.
    """

    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool
    depth: int | None

    def matches(self, path: str, last: str, depth: int, is_folder: bool) -> bool:
        if (self.only_folders and not is_folder) or self.depth not in (0, None, depth):
            return False
        return bool(self.regex.search(last if self.depth == 0 else path))


class IgnoreRules:
    """The files of the folders above count too, up to the repository's top, unless they name the folder.

    Someone who asks for an ignored folder wants what is in it.
    """

    def __init__(self, folder: Path) -> None:
        top = next((above for above in (folder, *folder.parents) if os.path.lexists(above / ".git")), folder)
        self._in_repository = os.path.lexists(top / ".git")
        self._top, self._start = top, folder.relative_to(top).parts
        self._rules: dict[tuple[str, ...], list[_Rule]] = {}
        if any(self._names(self._start[: depth + 1], True) for depth in range(len(self._start))):
            self._top, self._start, self._rules = folder, (), {}
        self._folder = folder
        # Ignored folders that are entered only for the tracked files in them.
        self._entered: set[str] = set()

    @cached_property
    def _tracked(self) -> set[str]:
        return _tracked_names(self._folder) if self._in_repository else set()

    def ignores(self, name: str, is_folder: bool) -> bool:
        """`name` is below the uploaded folder."""
        parts = (*self._start, *name.split("/"))
        if parts[-1] == ".git":
            return True
        if name.rpartition("/")[0] not in self._entered and not self._names(parts, is_folder):
            return False
        if is_folder and name in self._tracked:
            self._entered.add(name)
        return name not in self._tracked

    def _names(self, parts: tuple[str, ...], is_folder: bool) -> bool:
        for at in reversed(range(len(parts))):
            path = "/".join(parts[at:])
            for rule in reversed(self._rules_in(parts[:at])):
                if rule.matches(path, parts[-1], len(parts) - at, is_folder):
                    return rule.ignores
        return False

    def _rules_in(self, parts: tuple[str, ...]) -> list[_Rule]:
        if parts not in self._rules:
            names = (".gitignore",) if parts else (".git/info/exclude", ".gitignore")
            lines = (line for name in names for line in _lines(self._top.joinpath(*parts, name)))
            self._rules[parts] = [rule for line in lines if (rule := _rule(line))]
        return self._rules[parts]


def _tracked_names(folder: Path) -> set[str]:
    """The tracked files below the folder, submodules' too, and the folders on the way to them."""
    # A repository's configuration can name a program for git to run, and listing needs none.
    settings = ["-c", "core.fsmonitor=", "-c", "safe.directory=*"]
    command = ["git", *settings, "ls-files", "-z", "--recurse-submodules"]
    # In a git hook these name another repository.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        listed = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=False).stdout
    except FileNotFoundError:
        return set()
    names = set()
    for name in filter(None, os.fsdecode(listed).split("\0")):
        while name and name not in names:
            names.add(name)
            name = name.rpartition("/")[0]  # noqa: PLW2901
    return names


def _lines(path: Path) -> list[str]:
    data = path.read_bytes() if os.path.isfile(path) else b""
    # Windows PowerShell's `>` writes UTF-16.
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", "replace").splitlines()
    return data.decode("utf-8-sig", "surrogateescape").splitlines()


def _rule(line: str) -> _Rule | None:
    """Git passes over a line that is no pattern, too."""
    only_folders = line.rstrip().endswith("/")
    text = line.rstrip()[:-1] if only_folders else line
    depth = None if "**" in text else len(text.removeprefix("!").removeprefix("/").split("/"))
    with contextlib.suppress(ValueError, re.error):
        for pattern in GitIgnoreSpec.from_lines([text]).patterns:
            if pattern.include is not None and pattern.regex:
                return _Rule(pattern.regex, pattern.include, only_folders, depth if "/" in text else 0)
    return None
