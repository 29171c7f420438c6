"""A pool's `autoscale` table, checked and with every unit resolved."""

from typing import Any

from msgspec import Struct

from bidwire_shared.model.node_info import NodeInfo


class Autoscale(Struct, frozen=True, kw_only=True):
    """`node` is what a launched node is expected to say of itself, and `node_flags` make it so.

    `env` is for its agent. `options` are the provider's own keys, whose paths are relative to `folder`.
    """

    provider: str
    node: NodeInfo
    max: int
    min: int = 0
    max_idle_s: float = 1200.0
    max_starting_s: float = 1200.0
    max_disconnected_s: float = 600.0
    list_every_s: float = 10.0
    listing_lag_s: float = 60.0
    call_timeout_s: float = 120.0
    node_flags: tuple[str, ...] = ()
    env: dict[str, str] = {}
    options: dict[str, Any] = {}
    folder: str = "."
