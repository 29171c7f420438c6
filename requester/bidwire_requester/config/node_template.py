"""Reads a pool's `node` table: what its nodes will say of themselves, and the flags that make it so."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from bidwire_requester.config.table import Reader, boolean, read_table, text, text_table, texts
from bidwire_shared.errors import InputError
from bidwire_shared.model.node_description import (
    ARCHES,
    parse_engines,
    parse_gpus,
    parse_labels,
    parse_name,
    parse_trust,
    parse_volumes,
)
from bidwire_shared.model.node_info import Features, NodeInfo
from bidwire_shared.model.resources import Device, Hardware
from bidwire_shared.model.units import exact_size, format_milli, parse_cpu, parse_size, quoted
from bidwire_shared.model.volumes import Volume
from bidwire_shared.version import VERSION

_LISTS = {
    "engines": "--engine",
    "allow_paths": "--allow-path",
    "allow_urls": "--allow-url",
    "shared_paths": "--shared-path",
    "trust": "--trust",
    "volumes": "--volume",
}
_TEXTS = {"run_as": "--run-as", "bid_hook": "--bid-hook"}


def read_node(value: object, pool: str, here: Path | None) -> tuple[NodeInfo, tuple[str, ...]]:
    """`here` is the configuration's folder if the nodes run on this machine, which then fills the gaps."""
    readers: dict[str, Reader] = {
        "cpu": _cpu,
        "memory": _size,
        "disk": _size,
        "gpus": _gpus,
        "declare_gpus": boolean,
        "volumes": _volumes,
        "labels": _labels,
        "os": _word,
        "arch": _word,
        "engines": lambda value: parse_engines(texts(value)),
        "allow_paths": partial(_folders, here),
        "allow_urls": texts,
        "shared_paths": partial(_folders, here),
        "trust": lambda value: parse_trust(texts(value)),
    }
    found = {"cpu": 1000, "gpus": (), "labels": {}, "declare_gpus": here is not None}
    found |= read_table(value, readers | dict.fromkeys(_TEXTS, text))
    unstated = _this_machine(here) if here else {"memory": 0, "disk": 0, "os": "linux", "arch": "amd64"}
    return _info(unstated | found, pool), _flags(found, pool)


def _this_machine(folder: Path) -> dict[str, Any]:
    system = os.uname()
    return {
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "disk": shutil.disk_usage(folder).free,
        "os": system.sysname.lower(),
        "arch": system.machine,
    }


def _info(found: dict[str, Any], pool: str) -> NodeInfo:
    # No job can ask for a node by a name that it does not have yet.
    name = "(not launched yet)"
    own_labels = {
        "name": name,
        "pool": pool,
        "os": found["os"],
        "arch": ARCHES.get(found["arch"], found["arch"]),
    }
    local = ("local",) if found.get("allow_paths") else ()
    urls = found.get("allow_urls", ())
    s3 = ("s3",) if any(url.startswith("s3://") for url in urls) else ()
    http = ("http",) if any(not url.startswith("s3://") for url in urls) else ()
    given = parse_volumes(found.get("volumes", ()))
    volumes = tuple(Volume(volume.kind, volume.size_bytes or 0) for volume in given)
    return NodeInfo(
        name=name,
        hardware=Hardware(found["cpu"], found["memory"], found["disk"], found["gpus"], volumes),
        volume_ids=tuple(volume.folder for volume in given),
        gpu_ids=("",) * len(found["gpus"]),
        version=VERSION,
        pool=pool,
        labels=found["labels"] | own_labels,
        features=Features(
            engines=found.get("engines") or ("process",),
            storages=("upload", "inline", *local, *http, *s3, "job"),
            publishers=("cluster", *local, *s3),
        ),
        confines=True,
    )


def _flags(found: dict[str, Any], pool: str) -> tuple[str, ...]:
    flags = [("--pool", pool), ("--cpu", format_milli(found["cpu"]))]
    flags += [(f"--{key}", exact_size(found[key])) for key in ("memory", "disk") if key in found]
    if found["declare_gpus"]:
        flags.append(("--gpus", ",".join(map(_gpu_text, found["gpus"])) or "none"))
    flags += [("--label", f"{key}={value}") for key, value in found["labels"].items()]
    flags += [(flag, item) for key, flag in _LISTS.items() for item in found.get(key, ())]
    flags += [(flag, found[key]) for key, flag in _TEXTS.items() if key in found]
    return tuple(f"{flag}={value}" for flag, value in flags)


def _gpu_text(device: Device) -> str:
    return f"1x{device.model}:{exact_size(device.memory_bytes)}"


def _cpu(value: object) -> int:
    if not (cpu_milli := parse_cpu(str(value))):
        raise InputError("it must be above 0")
    return cpu_milli


def _gpus(value: object) -> tuple[Device, ...]:
    return parse_gpus([str(value)] if isinstance(value, int) else texts(value))


def _volumes(value: object) -> tuple[str, ...]:
    for typed, volume in zip(texts(value), parse_volumes(texts(value)), strict=True):
        if volume.size_bytes is None or "=/" not in typed:
            raise InputError(f"{quoted(typed, 200)} needs a full path and a size, as in ssd=/mnt/nvme0:1TB")
    return tuple(texts(value))


def _size(value: object) -> int:
    return parse_size(str(value))


def _word(value: object) -> str:
    return parse_name(text(value)).lower()


def _labels(value: object) -> dict[str, str]:
    labels = parse_labels(text_table(value) if isinstance(value, dict) else texts(value))
    for key, its_value in labels.items():
        if parse_labels([f"{key}={its_value}"]) != {key: its_value}:
            raise InputError(
                f"a node would read {quoted(its_value)} as several labels: give each its own key"
            )
    return labels


def _folders(here: Path | None, value: object) -> tuple[str, ...]:
    paths = tuple(str(here / os.path.expanduser(path)) if here else path for path in texts(value))
    for path in paths:
        if not os.path.isabs(path):
            raise InputError(f"{quoted(path, 200)} is on another machine: write its full path")
        if here and not os.path.isdir(path):
            raise InputError(f"{quoted(path, 200)} is not a folder: make it, or name another")
    return paths
