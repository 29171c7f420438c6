"""Each client's stored secrets. No answer ever has a value: only the node that wins a task gets it."""

from datetime import UTC, datetime

from bidwire_requester.api.caller import Caller
from bidwire_requester.config.secrets_key import OVERHEAD_BYTES
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state import records
from bidwire_shared.errors import InputError
from bidwire_shared.model.secrets import MAX_SECRETS, MAX_SECRETS_BYTES, check_secret
from bidwire_shared.model.units import format_size
from bidwire_shared.protocol import api
from bidwire_shared.protocol.admin_views import SecretView


def set_secret(cluster: SchedulerState, caller: Caller, command: api.SetSecret) -> None:
    owner, name = caller.client, command.name
    check_secret(name, command.value)
    others = [stored for key, stored in cluster.state.secrets.get(owner, {}).items() if key != name]
    size = len(command.value.encode()) + sum(len(stored.encrypted) - OVERHEAD_BYTES for stored in others)
    if len(others) >= MAX_SECRETS or size > MAX_SECRETS_BYTES:
        raise InputError(
            f"a client may store {MAX_SECRETS} secrets, of {format_size(MAX_SECRETS_BYTES)} in all:"
            " remove one with `bidwire secret rm`",
            "too_large",
        )
    encrypted = cluster.config.secrets_key.encrypt(owner, name, command.value)
    cluster.record(records.SecretSet(owner, name, encrypted, cluster.clock.wall))
    caller.audit(cluster, "secret set", name)


def encrypt_secret(cluster: SchedulerState, client: str, request: api.EncryptSecret) -> bytes:
    check_secret(request.name, request.value)
    return cluster.config.secrets_key.encrypt(client, request.name, request.value)


def remove_secret(cluster: SchedulerState, caller: Caller, command: api.RemoveSecret) -> None:
    if command.name in cluster.state.secrets.get(caller.client, ()):
        cluster.record(records.SecretRemoved(caller.client, command.name))
        caller.audit(cluster, "secret rm", command.name)


def secret_views(cluster: SchedulerState, client: str) -> list[SecretView]:
    return [
        SecretView(
            name, datetime.fromtimestamp(stored.at, UTC), bool(cluster.secret_values(client, [name], {}))
        )
        for name, stored in sorted(cluster.state.secrets.get(client, {}).items())
    ]
