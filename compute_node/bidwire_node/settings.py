"""A node's settings, checked and resolved from its flags."""

import hashlib
import os
import pwd
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from bidwire_shared.errors import InputError
from bidwire_shared.model.node_description import (
    VolumeSetting,
    parse_address,
    parse_engines,
    parse_gpus,
    parse_labels,
    parse_name,
    parse_trust,
    parse_volumes,
)
from bidwire_shared.model.resources import Device
from bidwire_shared.model.units import parse_cpu, parse_gpu, parse_size, quoted
from bidwire_shared.protocol.subjects import subject_id, trusted_ids
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.wire import MAX_AMOUNT

DEFAULT_MAX_LOG_BYTES = 2**62  # No limit, as a number that every keeper understands.
DEFAULT_CACHE_BYTES = 10 * 2**30
# PyTorch with CUDA takes about 6 GB, and as much again in uv's cache.
DEFAULT_ENV_CACHE_BYTES = 40 * 2**30

T = TypeVar("T")
Texts = str | Sequence[str] | None


class NodeSettings(msgspec.Struct, frozen=True, kw_only=True):
    """A capacity or `gpus` of None is detected. A per-job maximum of None is the capacity.

    Without `engines`, the node offers each one that works. `outside_gpu_bytes` is how much of a GPU others
    may hold while it is on offer, if the owner has said. `trust` is for `is_trusted`.
    """

    name: str
    state_dir: Path
    pool: str = "default"
    # Where other nodes reach this one. Without it, the address from which it reaches the cluster.
    address: str = ""
    labels: dict[str, str] = {}
    cpu_milli: int | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    gpus: tuple[Device, ...] | None = None
    outside_gpu_bytes: int | None = None
    volumes: tuple[VolumeSetting, ...] = ()
    max_job_cpu_milli: int | None = None
    max_job_memory_bytes: int | None = None
    max_job_disk_bytes: int | None = None
    max_job_gpu_milli: int | None = None
    engines: tuple[str, ...] = ()
    container_runtime: str | None = None
    container_flags: tuple[str, ...] = ()
    shared_paths: tuple[Path, ...] = ()
    allow_paths: tuple[Path, ...] = ()
    # No flag: the files with the node's credentials, which confined tasks must not see.
    private_paths: tuple[Path, ...] = ()
    allow_urls: tuple[str, ...] = ()
    cache_bytes: int = DEFAULT_CACHE_BYTES
    env_cache_bytes: int = DEFAULT_ENV_CACHE_BYTES
    # No flag: a node that lasts for one command builds from its user's own uv cache, which outlives it.
    is_temporary: bool = False
    run_as: str | None = None
    trust: tuple[str, ...] = ()
    bid_hook: str | None = None
    max_log_bytes: int = DEFAULT_MAX_LOG_BYTES


def node_settings(
    state_root: Path,
    *,
    name: str | None = None,
    pool: str | None = None,
    address: str | None = None,
    labels: Texts | Mapping[str, str] = None,
    state_dir: str | Path | None = None,
    cpu: str | None = None,
    memory: str | None = None,
    disk: str | None = None,
    gpus: Texts = None,
    allow_outside_gpu_use: str | None = None,
    volumes: Texts = None,
    max_job_cpu: str | None = None,
    max_job_memory: str | None = None,
    max_job_disk: str | None = None,
    max_job_gpu: str | None = None,
    engines: Texts = None,
    container_runtime: str | None = None,
    container_flags: Texts = None,
    shared_paths: Texts = None,
    allow_paths: Texts = None,
    allow_urls: Texts = None,
    cache_size: str | None = None,
    env_cache_size: str | None = None,
    run_as: str | None = None,
    trust: Texts = None,
    bid_hook: str | None = None,
    max_log: str | None = None,
) -> NodeSettings:
    """Raises an `InputError` that names the flag at fault."""
    name = _flag("--name", parse_name, name) or os.uname().nodename
    max_log_bytes = _flag("--max-log", parse_size, max_log)
    cache_bytes = _flag("--cache-size", parse_size, cache_size)
    env_cache_bytes = _flag("--env-cache-size", parse_size, env_cache_size)
    settings = NodeSettings(
        name=name,
        state_dir=_absolute(state_dir or state_root / folder_name(name)),
        pool=_flag("--pool", parse_name, pool) or "default",
        address=_flag("--address", parse_address, address or None) or "",
        labels=_flag("--label", parse_labels, labels if isinstance(labels, Mapping) else _several(labels))
        or {},
        cpu_milli=_flag("--cpu", parse_cpu, cpu),
        memory_bytes=_flag("--memory", parse_size, memory),
        disk_bytes=_flag("--disk", parse_size, disk),
        gpus=_flag("--gpus", parse_gpus, _several(gpus) or None),
        outside_gpu_bytes=_flag("--allow-outside-gpu-use", _size_or_any, allow_outside_gpu_use),
        volumes=_flag("--volume", parse_volumes, _several(volumes)) or (),
        max_job_cpu_milli=_flag("--max-job-cpu", parse_cpu, max_job_cpu),
        max_job_memory_bytes=_flag("--max-job-memory", parse_size, max_job_memory),
        max_job_disk_bytes=_flag("--max-job-disk", parse_size, max_job_disk),
        max_job_gpu_milli=_flag("--max-job-gpu", parse_gpu, max_job_gpu),
        engines=_flag("--engine", parse_engines, _several(engines)) or (),
        container_runtime=container_runtime or None,
        container_flags=_flag("--container-flag", _container_flags, container_flags) or (),
        shared_paths=_flag("--shared-path", _folders, shared_paths) or (),
        allow_paths=_flag("--allow-path", _folders, allow_paths) or (),
        allow_urls=tuple(
            address for text in _several(allow_urls) for address in text.replace(",", " ").split()
        ),
        cache_bytes=DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes,
        env_cache_bytes=DEFAULT_ENV_CACHE_BYTES if env_cache_bytes is None else env_cache_bytes,
        run_as=_flag("--run-as", _user, run_as),
        trust=trusted_ids(_flag("--trust", parse_trust, _several(trust)) or ()),
        bid_hook=bid_hook or None,
        max_log_bytes=DEFAULT_MAX_LOG_BYTES if max_log_bytes is None else max_log_bytes,
    )
    _flag("--volume", _check_volumes, settings)
    return settings


def _check_volumes(settings: NodeSettings) -> None:
    """A volume's folder is hidden from others' tasks, and whoever gets a disk has it alone."""
    folders = [Path(os.path.realpath(volume.folder)) for volume in settings.volumes]
    opened = {path.resolve() for path in (*settings.shared_paths, *settings.allow_paths)}
    for folder in folders:
        name = quoted(str(folder), 200)
        if folders.count(folder) > 1:
            raise InputError(f"{name} is given twice: keep one")
        if folder in opened:
            raise InputError(
                f"{name} is open to every task, and a volume is private: name a folder inside it"
            )


def _flag(flag: str, parse: Callable[[Any], T], typed: object) -> T | None:
    try:
        return None if typed is None else parse(typed)
    except InputError as error:
        raise InputError(f"{flag}: {error.message}") from None


def _several(texts: Texts) -> list[str]:
    return [text for text in ([texts] if isinstance(texts, str) else texts or ()) if text.strip()]


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def folder_name(name: str) -> str:
    """Hosts may share a home folder, and a file system may ignore letter case: hence the digest."""
    # A Mac's host name follows its network. A container's machine id changes when it restarts.
    host = machine_id() if sys.platform == "darwin" else os.uname().nodename
    return f"{subject_id(name)[:24]}-{hashlib.sha256(os.fsencode(f'{host}/{name}')).hexdigest()[:10]}"


def _container_flags(texts: Texts) -> tuple[str, ...]:
    words: list[str] = []
    for text in _several(texts):
        try:
            parts = shlex.split(text)
        except ValueError:
            raise InputError(f"{quoted(text, 200)} has an open quote: close it") from None
        if not parts[0].startswith("-"):
            example = "--container-flag=--ipc=host"
            raise InputError(f"{quoted(text, 200)} is not a flag: write one such as {example}")
        words += parts
    return tuple(words)


def _size_or_any(text: str) -> int:
    try:
        return MAX_AMOUNT if text.strip().lower() == "any" else parse_size(text)
    except InputError as error:
        raise InputError(f"{error.message}. To offer GPUs whoever uses them, write any") from None


def _folders(texts: Texts) -> tuple[Path, ...]:
    paths = tuple(map(_absolute, _several(texts)))
    for path in paths:
        if not os.path.isdir(path):
            raise InputError(f"{quoted(str(path), 200)} is not a folder: mount it before the node starts")
    return paths


def _user(text: str) -> str:
    try:
        user = pwd.getpwuid(int(text)) if text.isdecimal() else pwd.getpwnam(text)
    except (KeyError, ValueError):
        raise InputError(f"this machine has no user {quoted(text)}: create it, or name another") from None
    if os.geteuid() not in (0, user.pw_uid):
        raise InputError(
            f"only root can run tasks as {user.pw_name}: start the node as root, or as that user"
        )
    return user.pw_name
