"""The requester's settings and their defaults."""

import math
from pathlib import Path
from typing import Any

import msgspec

from bidwire_requester.config.secrets_key import SecretsKey
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.webhook import Webhook


class Autoscale(msgspec.Struct, frozen=True, kw_only=True):
    """A pool's `autoscale` table, checked and with every unit resolved.

    `node` is what a launched node is expected to say of itself, and `node_flags` make it so.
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


class User(msgspec.Struct, frozen=True):
    """`gpu_milli` is the most for the owner's tasks that cannot be preempted."""

    weight: float = 1.0
    gpu_milli: int | None = None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """`keep_jobs` counts finished jobs, and `keep_tasks` their tasks. Each thing goes at its first bound.

    Only `keep_unfetched_s` removes a result that its owner has not fetched. A size of None follows the disk.
    `store_folder` is no setting: it is where NATS keeps its streams, if that is on this machine.
    `owner` is the client whose cluster it is, as its name stands in subjects. Empty trusts every client.
    """

    owner: str = ""
    min_version: str = ""
    over_ask: int = 3
    lost_after_s: float = 60.0
    restart_grace_s: float = 900.0
    replicas: int = 1
    keep_jobs_s: float = math.inf
    keep_jobs: int = 100_000
    keep_tasks: int = 2_000_000
    keep_logs_s: float = math.inf
    keep_logs_bytes: int | None = None
    keep_bids_s: float = math.inf
    keep_bids_bytes: int = 256 * 2**20
    keep_series_bytes: int = 512 * 2**20
    keep_files_s: float = math.inf
    keep_files_bytes: int | None = None
    keep_unfetched_s: float = math.inf
    max_queued_jobs: int = 1_000_000
    reserve_after_s: float = 30.0
    pools: dict[str, Autoscale] = {}
    # By the name in subjects. "default" is for everyone else.
    users: dict[str, User] = {}
    min_runtime_s: float = 600.0
    allow_notify: tuple[Webhook, ...] = ()
    store_folder: Path | None = None
    secrets_key_file: Path | None = None
    # Unless it is read from that file, it lasts as long as this process.
    secrets_key: SecretsKey = SecretsKey()

    def user(self, client: str) -> User:
        return self.users.get(client) or self.users.get("default") or User()

    def distrusts(self, client: str) -> bool:
        """Whether nodes keep this client's tasks apart from the machine, unless told to trust it."""
        return self.owner not in ("", client)
