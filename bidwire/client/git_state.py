"""Finds the git commit that a job's code is from. It runs no program that a repository names."""

import asyncio
import os
import subprocess
import time
from typing import NamedTuple

from msgspec.structs import replace

from bidwire_shared.model.job import GitState, JobSpec
from bidwire_shared.runtime.host_id import machine_id

# In a huge repository, a submission does not wait to learn whether the tree is dirty.
_STATUS_S = 1.0
_OTHER_CALL_S = 5.0
# A loop of submissions shares one reading for this long, and for longer where git is slow.
_SHARED_S = 1.0
_SHARED_PER_COST = 50
_REMEMBERED_PATHS = 1000
_OWN_FILES = ("HEAD", "logs/HEAD", "index")
_HARMLESS = {"core.fsmonitor": "", "core.hooksPath": os.devnull, "protocol.allow": "never"}
# Set inside a hook, where they name that hook's repository.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class _Reading(NamedTuple):
    """`stamps` are those of git's own files in `git_folder`, and `content` is an upload's hash."""

    state: GitState | None
    expires_at: float
    git_folder: str = ""
    stamps: tuple[int, ...] = ()
    content: str = ""

    def holds_for(self, content: str) -> bool:
        if time.monotonic() >= self.expires_at:
            return False
        if self.state is None:
            return True
        may_be_edited = self.state.dirty is False and content != self.content
        return not may_be_edited and self.stamps == _stamps(self.git_folder)


_readings: dict[str, _Reading] = {}


async def with_git(given: list[JobSpec], uploaded: list[JobSpec]) -> list[JobSpec]:
    """The `uploaded` jobs, each with its commit. `given` are the same jobs before their files were sent."""
    found = []
    for before, spec in zip(given, uploaded, strict=True):
        state = None
        for path, content in () if spec.git else _code_of(before, spec):
            state = state or await git_state(path, content)
        found.append(replace(spec, git=state) if state else spec)
    return found


def _code_of(before: JobSpec, spec: JobSpec) -> list[tuple[str, str]]:
    """Paths with their content's hash, the likeliest first. An upload of earlier says nothing of today."""
    if not any(item.storage == "upload" for item in spec.inputs):
        folder = local_folder(spec)
        return [(folder, "")] if folder else []
    pairs = zip(before.inputs, spec.inputs, strict=True)
    sent = [item for old, item in pairs if old.storage == "upload" and not old.sha256]
    sent.sort(key=lambda item: item.target != ".")
    return [(item.source.removeprefix("upload:"), item.sha256) for item in sent]


def local_folder(spec: JobSpec) -> str:
    """The one that the job starts in, if it was named on this machine."""
    origin = spec.origin
    return spec.workdir or origin.folder if origin and origin.machine == machine_id() else ""


async def git_state(path: str, content: str = "") -> GitState | None:
    """None without git, a repository or a first commit."""
    if not ((reading := _readings.get(path)) and reading.holds_for(content)):
        if len(_readings) >= _REMEMBERED_PATHS:
            _readings.clear()
        if root := _root_of(path):
            reading = await asyncio.to_thread(_read, root, content)
        else:
            reading = _Reading(None, time.monotonic() + _SHARED_S)
        _readings[path] = reading
    return reading.state


def describe_git(state: GitState) -> str:
    note = {False: "", True: " (dirty)", None: " (perhaps dirty: git took too long to tell)"}
    return state.commit + note[state.dirty]


def _root_of(path: str) -> str | None:
    folder = os.path.realpath(path)
    if not os.path.exists(folder):
        return None
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def _read(root: str, content: str) -> _Reading:
    began = time.monotonic()
    try:
        lines = _git(root, "rev-parse", "--absolute-git-dir", "HEAD^{commit}")
    except (OSError, subprocess.SubprocessError):
        return _Reading(None, time.monotonic() + _SHARED_S)
    git_folder, _, commit = lines.rstrip("\n").rpartition("\n")
    stamps = _stamps(git_folder)
    try:
        dirty = _is_dirty(root, time.monotonic() + _STATUS_S)
    except (OSError, subprocess.SubprocessError):
        dirty = None
    now = time.monotonic()
    expires_at = now + max(_SHARED_S, (now - began) * _SHARED_PER_COST)
    return _Reading(GitState(commit, dirty), expires_at, git_folder, stamps, content)


def _is_dirty(root: str, deadline: float) -> bool:
    """A new file counts, unless git ignores it."""
    listed = _git(root, "config", "--list", "--name-only", "--show-scope", "-z").split("\0")
    # To compare a file, git runs its filter. The user's own, such as that of LFS, may stay.
    no_filters = {
        key: ""
        for scope, key in zip(listed[::2], listed[1::2], strict=False)
        if key.startswith("filter.") and scope not in ("system", "global")
    }
    status = (
        "status",
        "--porcelain",
        "--no-renames",
        "--untracked-files=normal",
        "--ignore-submodules=dirty",
    )
    if _git(root, *status, settings=no_filters, timeout_s=deadline - time.monotonic()):
        return True
    # Each submodule has settings of its own, so git must not enter it by itself.
    return any(_is_dirty(folder, deadline) for folder in _submodules(root))


def _submodules(root: str) -> list[str]:
    if not os.path.isfile(os.path.join(root, ".gitmodules")):
        return []
    entries = (
        entry.partition("\n") for entry in _git(root, "config", "-f", ".gitmodules", "-lz").split("\0")
    )
    folders = (
        os.path.realpath(os.path.join(root, path)) for key, _, path in entries if key.endswith(".path")
    )
    return [path for path in folders if path.startswith(f"{root}/") and os.path.exists(f"{path}/.git")]


def _git(
    root: str, *words: str, settings: dict[str, str] | None = None, timeout_s: float = _OTHER_CALL_S
) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
    settings = _HARMLESS | (settings or {})
    # Not with -c, which cannot name a filter that has an = in its name.
    env["GIT_CONFIG_COUNT"] = str(len(settings))
    for number, (key, value) in enumerate(settings.items()):
        env[f"GIT_CONFIG_KEY_{number}"], env[f"GIT_CONFIG_VALUE_{number}"] = key, value
    # A git before 2.31 passes over those variables.
    flags = [word for key, value in settings.items() if "=" not in key for word in ("-c", f"{key}={value}")]
    command = ["git", "--no-optional-locks", *flags, "-C", root, *words]
    done = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s, check=True
    )
    return os.fsdecode(done.stdout)


def _stamps(git_folder: str) -> tuple[int, ...]:
    """They change with a commit, a checkout and an `add`."""
    stamps: list[int] = []
    for name in _OWN_FILES:
        try:
            found = os.stat(f"{git_folder}/{name}")
        except OSError:
            continue
        stamps += found.st_mtime_ns, found.st_size, found.st_ino
    return tuple(stamps)
