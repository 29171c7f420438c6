"""What the records about secrets, the audit and the fleet do."""

from typing import get_args

from msgspec.structs import replace

from bidwire_requester.state import records
from bidwire_requester.state.contents import Contents, Effects
from bidwire_requester.state.fleet_records import FleetRecord


def _secret_set(state: Contents, record: records.SecretSet) -> None:
    state.secrets.setdefault(record.owner, {})[record.name] = record


def _secret_removed(state: Contents, record: records.SecretRemoved) -> None:
    del state.secrets[record.owner][record.name]


def _secrets_revoked(state: Contents, record: records.SecretsRevoked) -> None:
    """A job keeps the names, so that it fails and does not run without the values."""
    state.secrets.pop(record.owner, None)
    for job in state.jobs.values():
        if job.owner == record.owner and (carried := job.spec.encrypted_secrets):
            job.spec = replace(job.spec, encrypted_secrets=dict.fromkeys(carried, b""))
            job.revision += 1


def _audited(state: Contents, record: records.Audited) -> None:
    state.audit.add(record)


def _fleet_changed(state: Contents, record: FleetRecord) -> None:
    state.fleet.apply(record)


EFFECTS: Effects = {
    records.SecretSet: _secret_set,
    records.SecretRemoved: _secret_removed,
    records.SecretsRevoked: _secrets_revoked,
    records.Audited: _audited,
    **dict.fromkeys(get_args(FleetRecord), _fleet_changed),
}
