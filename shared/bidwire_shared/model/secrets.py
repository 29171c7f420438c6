"""What may be stored as a secret. The client and the requester apply the same checks."""

from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_check import check_secret_name
from bidwire_shared.model.units import format_size

# For each client. All of them must fit in an award, beside the largest job.
MAX_SECRETS = 100
MAX_SECRETS_BYTES = 64 * 1024


def check_secret(name: str, value: str) -> None:
    """No error shows the value."""
    check_secret_name(name)
    if not isinstance(value, str) or "\0" in value or value.encode(errors="ignore").decode() != value:
        raise InputError(f"the secret {name} is not text: encode it first, such as with base64")
    if not value.strip():
        raise InputError(f"the secret {name} is empty: give its value")
    if len(value.encode()) > MAX_SECRETS_BYTES:
        raise InputError(f"the secret {name} is above the limit of {format_size(MAX_SECRETS_BYTES)}")


def why_missing(spec: JobSpec, name: str) -> str:
    """For one of the job's secrets that the requester has no value of."""
    if name in spec.encrypted_secrets:
        return (
            "the job's environment was encrypted for another owner or with another key, or was deleted when"
            " its owner was revoked: submit its script again"
        )
    return f"the secret {name} is gone: store it with `bidwire secret set {name}`, and retry"
