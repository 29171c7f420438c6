"""The providers, which list, launch and terminate a pool's instances. Each is imported when it is named."""

import os
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, Protocol

from bidwire_requester.config.settings import Autoscale
from bidwire_requester.config.table import Reader
from bidwire_requester.provider_calls import Sighting

PROVIDERS = {
    "local": "Local",
    "command": "Command",
    "ec2": "Ec2",
}


class Order(NamedTuple):
    """The instance is to run `bidwire ARGUMENTS` with `env`, which holds its secrets.

    `token` is the same for each repeat of one launch, and differs for every other.
    """

    node: str
    token: str
    arguments: list[str]
    env: dict[str, str]


class Provider(Protocol):
    """Each call has a thread, beside others. If it raises or is stopped at a `checkpoint`, it is repeated."""

    # Its own keys in the `autoscale` table, and its defaults for any key of that table.
    KEYS: ClassVar[dict[str, Reader]]
    DEFAULTS: ClassVar[dict[str, Any]]
    # Whether its nodes run on the requester's machine, as its user.
    IS_HERE: ClassVar[bool]

    def __init__(self, cluster: str, pool: str, settings: Autoscale) -> None: ...

    @staticmethod
    def check(settings: Autoscale) -> None:
        """Raise `BadKey` for what is missing or cannot work."""

    def instances(self) -> list[Sighting]:
        """All of this cluster's and pool's, or an error. Never a part of them."""

    def launch(self, order: Order) -> Sighting: ...

    def terminate(self, node: str, ids: tuple[str, ...]) -> None:
        """An instance that is already gone is no error."""


def provider_class(name: str) -> type[Provider]:
    found: type[Provider] = getattr(import_module(f"{__name__}.{name}"), PROVIDERS[name])
    return found


def without_cluster_variables() -> dict[str, str]:
    """For a child that must not inherit this process's way into the cluster."""
    return {
        name: value
        for name, value in os.environ.items()
        if name == "BIDWIRE_HOME" or not name.startswith("BIDWIRE_")
    }
