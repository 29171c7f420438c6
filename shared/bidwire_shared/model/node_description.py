"""A node's name, labels, engines, GPUs and volumes as its owner types them, in flags or in a pool's table."""

import ipaddress
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import ENGINES
from bidwire_shared.model.node_info import MAX_TRUSTED
from bidwire_shared.model.resources import MAX_GPUS, Device
from bidwire_shared.model.units import parse_size, quoted
from bidwire_shared.model.volumes import KINDS, MAX_VOLUMES, VolumeKind

OWN_LABELS = ("name", "pool", "os", "arch")
MAX_LABELS = 128 - len(OWN_LABELS)
MAX_NAME = 253
# One name for each processor, whatever the system calls it.
ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}

# One text may hold several labels, as an environment variable must.
_BETWEEN_LABELS = re.compile(r"(?<![,\s])[,\s]+(?=[^\s,=]+=)")
# What a selector can name.
_LABEL_KEY = re.compile(r"""[^\s,=!<>()"'&|;]+""")
# One text may hold several groups, as an environment variable must. A model's name may have spaces.
_BETWEEN_GROUPS = re.compile(r"\s*[,;]\s*|\s+(?=[0-9]+x)", re.IGNORECASE)
_GROUP = re.compile(
    r"(?:(?P<count>[0-9]{1,9})\s*[x*\N{MULTIPLICATION SIGN}]\s*)?+"
    r"(?P<model>[^\W_][^:]*?)\s*(?::(?P<memory>.*))?",
    re.IGNORECASE,
)
_HOST_NAME = re.compile(r"(?![0-9.]+$)\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?", re.ASCII)
_FORM = "write COUNTxMODEL:MEMORY, such as 4xT4:16GiB, or none"


def _text(text: str) -> str:
    if len(text) > MAX_NAME:
        raise InputError(f"{quoted(text)} is longer than the limit of {MAX_NAME} characters")
    if not text.isprintable():
        raise InputError(f"{quoted(text)} has a character that cannot be printed: remove it")
    return text


def parse_address(text: str) -> str:
    if _HOST_NAME.fullmatch(_text(text)):
        return text
    try:
        address = ipaddress.ip_address(text.removeprefix("[").removesuffix("]"))
    except ValueError:
        raise InputError(
            f"{quoted(text)} is no host's name or address: give one such as 10.0.0.7, with no port"
        ) from None
    if address.is_unspecified or address.is_multicast:
        raise InputError(f"others cannot connect to {address}: give this machine's own, such as 10.0.0.7")
    return str(address)


def parse_name(text: str) -> str:
    if not text.strip():
        raise InputError("it is empty: give a name, or leave the flag out")
    return _text(text.strip())


def parse_labels(typed: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(typed, Mapping):
        pairs = [(key, "=", value) for key, value in typed.items()]
    else:
        pairs = [
            pair.partition("=")
            for text in typed
            if text.strip()
            for pair in _BETWEEN_LABELS.split(text.strip())
        ]
    labels: dict[str, str] = {}
    for typed_key, sign, typed_value in pairs:
        key, value = _text(typed_key.strip()), _text(typed_value.strip())
        if not sign or not _LABEL_KEY.fullmatch(key):
            raise InputError(f"{quoted(key + sign + value)} is not a label: write KEY=VALUE, such as zone=eu")
        if key in OWN_LABELS:
            fix = f"use --{key}" if key in ("name", "pool") else "choose another key"
            raise InputError(f"the node sets the label {key} itself: {fix}")
        if labels.setdefault(key, value) != value:
            raise InputError(f"{quoted(key)} is both {quoted(labels[key])} and {quoted(value)}: keep one")
    if len(labels) > MAX_LABELS:
        raise InputError(f"a node has at most {MAX_LABELS} labels of its owner's")
    return labels


def parse_gpus(texts: Iterable[str]) -> tuple[Device, ...]:
    groups = [group for text in texts for group in _BETWEEN_GROUPS.split(text.strip()) if group]
    if any(group.lower() == "none" for group in groups):
        if len(groups) > 1:
            raise InputError("none cannot be combined with other GPUs: leave out one or the other")
        return ()
    devices: list[Device] = []
    for group in groups:
        count, device = _parse_group(group)
        if len(devices) + count > MAX_GPUS:
            raise InputError(f"a node has at most {MAX_GPUS} GPUs")
        devices += [device] * count
    return tuple(devices)


def _parse_group(group: str) -> tuple[int, Device]:
    match = _GROUP.fullmatch(group) if len(group) <= MAX_NAME and group.isprintable() else None
    # A bare number is more likely a count without its model than a model.
    if not match or (match["count"] is None and match["model"].isdigit()):
        raise InputError(f"{quoted(group)} does not describe GPUs: {_FORM}")
    memory_bytes = 0 if match["memory"] is None else parse_size(match["memory"])
    return int(match["count"] or 1), Device(match["model"], memory_bytes)


class VolumeSetting(NamedTuple):
    """A size of None is detected."""

    kind: VolumeKind
    folder: str
    size_bytes: int | None = None


def parse_volumes(texts: Sequence[str]) -> tuple[VolumeSetting, ...]:
    if len(texts) > MAX_VOLUMES:
        raise InputError(f"a node has at most {MAX_VOLUMES} volumes")
    return tuple(map(_parse_volume, texts))


def _parse_volume(text: str) -> VolumeSetting:
    word, _, rest = text.partition("=")
    folder, colon, size = rest.partition(":")
    kind = next((each for each in KINDS if each == word.strip().lower()), None)
    if not (kind and folder.strip()):
        raise InputError(
            f"{quoted(text, 200)} is not a volume: write KIND=DIR[:SIZE], such as ssd=/mnt/nvme0."
            f" The kinds are {', '.join(KINDS)}"
        )
    if (size_bytes := parse_size(size) if colon else None) == 0:
        raise InputError(f"{quoted(text, 200)} has a size of 0: leave it out to offer what is free")
    return VolumeSetting(kind, _text(os.path.abspath(os.path.expanduser(folder.strip()))), size_bytes)


def parse_trust(texts: Iterable[str]) -> tuple[str, ...]:
    names = {_text(name.strip()) for text in texts for name in text.split(",") if name.strip()}
    if len(names) > MAX_TRUSTED:
        raise InputError(f"it names over {MAX_TRUSTED} clients: name fewer, or write '*' for everyone")
    return tuple(sorted(names))


def parse_engines(texts: Iterable[str]) -> tuple[str, ...]:
    names = dict.fromkeys(name for text in texts for name in text.lower().replace(",", " ").split())
    for name in names:
        if name not in ENGINES:
            raise InputError(f"{quoted(name)} is not an engine: choose from {', '.join(ENGINES)}")
    return tuple(names)
