"""Reads the `[pools.NAME.autoscale]` tables of the requester's configuration."""

import re
from collections.abc import Set
from functools import partial
from pathlib import Path

from bidwire_requester.autoscale.providers import PROVIDERS, provider_class
from bidwire_requester.config.node_template import read_node
from bidwire_requester.config.settings import Autoscale
from bidwire_requester.config.table import (
    BadKey,
    Reader,
    at_key,
    closest,
    duration,
    key_of,
    read_table,
    table,
    text,
    text_table,
    whole,
)
from bidwire_shared.errors import InputError
from bidwire_shared.model.node_description import parse_name
from bidwire_shared.model.units import quoted
from bidwire_shared.transport.address import Address

MAX_NODES = 10_000
_MAX_POOLS = 256
# Each is a field of `Autoscale` with _s, and has its least value here.
_DURATIONS = {
    "max_idle": 0,
    "max_starting": 1,
    "max_disconnected": 0,
    "list_every": 0.1,
    "listing_lag": 0,
    "call_timeout": 0.1,
}


def read_pools(folder: Path, outer_keys: Set[str], value: object) -> dict[str, Autoscale]:
    """`folder` is the file's, and `outer_keys` are those that belong at its top."""
    if len(table(value)) > _MAX_POOLS:
        raise InputError(f"that is more than the limit of {_MAX_POOLS} pools")
    pools = {}
    for typed, its_table in table(value).items():
        with at_key(typed):
            if key_of(typed) == "autoscale" and "provider" in table(its_table):
                raise InputError("the pool's name is missing: write [pools.NAME.autoscale]")
            if (name := parse_name(typed)) in pools:
                raise InputError("the pool is set twice: keep one")
            if found := read_table(its_table, {"autoscale": partial(_autoscale, folder, outer_keys, name)}):
                pools[name] = found["autoscale"]
    return pools


def _autoscale(folder: Path, outer_keys: Set[str], pool: str, value: object) -> Autoscale:
    given = {key_of(key): item for key, item in table(value).items()}
    for key in given.keys() & {"cpu", "memory", "disk", "gpus", "labels"}:
        raise InputError(f"{key} belongs in the node table: write node = {{ {key} = … }}")
    # TOML counts a line to the last header above it, however it is indented or set apart.
    for key in given.keys() & outer_keys:
        raise InputError(f"{key} is the requester's own key: move it above the first [header]")
    if "provider" not in given:
        if typo := closest("provider", given):
            raise InputError(f"unknown key {quoted(typo)}: did you mean provider?")
        raise BadKey("provider", f"it is missing: choose from {', '.join(PROVIDERS)}")
    with at_key("provider"):
        name = text(given["provider"]).lower()
        if name not in PROVIDERS:
            raise InputError(f"{quoted(name)} is not a provider: choose from {', '.join(PROVIDERS)}")
    provider = provider_class(name)
    readers: dict[str, Reader] = {
        "provider": text,
        "min": partial(whole, 0, MAX_NODES),
        "max": partial(whole, 0, MAX_NODES),
        "node": table,
        "url": _url,
        "env": _variables,
    }
    readers |= {key: partial(duration, least_s) for key, least_s in _DURATIONS.items()}
    found = provider.DEFAULTS | read_table(value, readers | provider.KEYS)
    if "max" not in found:
        raise BadKey("max", "it is missing: write the most nodes that the pool may have, such as max = 8")
    if found.get("min", 0) > found["max"]:
        raise BadKey("min", f"{found['min']} is above max, {found['max']}: lower it, or raise max")
    with at_key("node"):
        node, node_flags = read_node(found.get("node", {}), pool, folder if provider.IS_HERE else None)
    settings = Autoscale(
        provider=name,
        node=node,
        node_flags=node_flags,
        min=found.get("min", 0),
        max=found["max"],
        env=found.get("env", {}) | ({"BIDWIRE_URL": found["url"]} if "url" in found else {}),
        options={key: found[key] for key in provider.KEYS if key in found},
        folder=str(folder),
        **{f"{key}_s": found[key] for key in _DURATIONS if key in found},
    )
    provider.check(settings)
    return settings


def _url(value: object) -> str:
    Address(text(value)).check()
    return text(value)


def _variables(value: object) -> dict[str, str]:
    variables = text_table(value)
    for name in variables:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{quoted(name)} is not a variable's name: use letters, digits and _")
    return variables
