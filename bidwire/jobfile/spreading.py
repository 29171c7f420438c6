"""Reads how a job spreads: each task over replicas (`verify`), and the tasks over `pools`."""

import re
from collections.abc import Mapping

import msgspec

from bidwire.jobfile.value_schemas import MAX_WEIGHT
from bidwire.jobfile.values import entries, inside, is_unset, name, text, texts, whole_number
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_REPLICAS, MAX_TASKS, PoolShare, Verify
from bidwire_shared.model.units import quoted

AUTO = "auto"

Numbers = dict[str, int]


def verify(value: object) -> Numbers:
    if not isinstance(value, Mapping):
        match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", text(value))
        if not match:
            raise InputError(
                f"cannot read {quoted(text(value))}: write 2/3 for two of three replicas to agree"
            )
        value = {"agree": match[1], "replicas": match[2]}
    return _numbers(value, {"replicas": MAX_REPLICAS, "agree": MAX_REPLICAS}, least=2)


def verify_of(numbers: Numbers) -> Verify:
    """Unless `agree` is given, a majority must."""
    replicas = numbers.get("replicas", Verify().replicas)
    return Verify(replicas, numbers.get("agree", replicas // 2 + 1))


def pools(value: object) -> dict[str, Numbers] | str:
    """AUTO is no map, so that as a flag it replaces the pools of a file."""
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    pairs: list[tuple[object, object]]
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pieces = (piece.partition("=") for item in texts(value) for piece in item.split(","))
        pairs = [(key, weight if equals else None) for key, equals, weight in pieces]
    if not pairs:
        raise InputError("no pool is named: name one, or write auto for all of them")
    found: dict[str, Numbers] = {}
    for key, share in pairs:
        if (pool := name(key)) in found:
            raise InputError(f"the pool {quoted(pool)} is given twice: remove one of the two")
        with inside(pool):
            numbers = share if isinstance(share, Mapping) else {} if is_unset(share) else {"weight": share}
            found[pool] = _numbers(
                numbers, {"weight": MAX_WEIGHT, "min": MAX_TASKS, "max": MAX_TASKS}, least=0
            )
    return found


def pools_of(setting: dict[str, Numbers] | str) -> dict[str, PoolShare]:
    return {} if isinstance(setting, str) else {pool: PoolShare(**share) for pool, share in setting.items()}


def write_pools(shares: dict[str, PoolShare]) -> object:
    return msgspec.to_builtins(shares) or AUTO


def _numbers(value: object, limits: Numbers, least: int) -> Numbers:
    numbers = {}
    for key, item in entries(value, list(limits)).items():
        with inside(key):
            numbers[key] = whole_number(least, limits[key])(item)
    return numbers
