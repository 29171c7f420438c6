"""Reads the configuration's [users.NAME] and [preemption] tables."""

from collections.abc import Mapping, Set
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from bidwire_requester.config.settings import User
from bidwire_requester.config.table import Reader, at_key, converted, duration, key_of, read_table, table
from bidwire_shared.errors import InputError
from bidwire_shared.model.node_description import parse_name
from bidwire_shared.model.units import parse_gpu_total, quoted
from bidwire_shared.protocol.subjects import subject_id

_MAX_USERS = 10_000
_WEIGHT: Any = Annotated[float, Meta(ge=0.001, le=1_000_000)]


def _weight(value: object) -> float:
    return float(converted(str(value).strip(), _WEIGHT, "a number from 0.001 to 1000000, such as 2 or 0.5"))


def _gpus(value: object) -> int | None:
    """With "none", a user is free of the default's limit."""
    return None if key_of(str(value)) == "none" else parse_gpu_total(str(value))


_USER_KEYS: dict[str, Reader] = {"weight": _weight, "gpus": _gpus}
PREEMPTION_KEYS: dict[str, Reader] = {"min_runtime": partial(duration, 0)}


def read_users(outer_keys: Set[str], value: object) -> dict[str, User]:
    """By the name in subjects. What a user's table leaves out is as in the default's."""
    if len(table(value)) > _MAX_USERS:
        raise InputError(f"that is more than the limit of {_MAX_USERS:,} users")
    given: dict[str, dict[str, Any]] = {}
    for typed, its_table in table(value).items():
        with at_key(typed):
            if key_of(typed) in _USER_KEYS and not isinstance(its_table, dict):
                raise InputError("the user's name is missing: write [users.NAME], or [users.default] for all")
            name = "default" if key_of(typed) == "default" else subject_id(parse_name(typed))
            if name in given:
                raise InputError("the user is set twice: keep one")
            for key, item in table(its_table).items():
                if isinstance(item, dict):
                    raise InputError(f"{quoted(key)} is a table: put a name that has a dot in quotes")
                if key_of(key) in PREEMPTION_KEYS:
                    raise InputError(f"{key_of(key)} is the same for all users: move it below [preemption]")
            given[name] = _read(outer_keys, its_table, _USER_KEYS)
    merged = {name: given.get("default", {}) | its for name, its in given.items()}
    return {name: User(its.get("weight", 1.0), its.get("gpus")) for name, its in merged.items()}


def read_preemption(outer_keys: Set[str], value: object) -> dict[str, float]:
    """By the fields of `Config`."""
    return {f"{key}_s": seconds for key, seconds in _read(outer_keys, value, PREEMPTION_KEYS).items()}


def _read(outer_keys: Set[str], value: object, readers: Mapping[str, Reader]) -> dict[str, Any]:
    # TOML counts a line to the last header above it, however it is indented or set apart.
    for key in map(key_of, table(value)):
        if key in outer_keys:
            raise InputError(f"{key} is the requester's own key: move it above the first [header]")
    return read_table(value, readers)
