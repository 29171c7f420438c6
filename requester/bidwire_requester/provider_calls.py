"""What the scaler asks of a pool's provider, and what comes back. Each call is answered exactly once."""

from typing import Literal, NamedTuple

Phase = Literal["pending", "running", "stopped", "terminated"]


class Sighting(NamedTuple):
    """An instance as its provider sees it. A `pending` one is a request that has not been filled.

    `detail` says why it stopped.
    """

    node: str
    id: str
    phase: Phase = "running"
    started_at: float | None = None
    stopped_at: float | None = None
    detail: str = ""


class ListInstances(NamedTuple):
    cluster: str
    pool: str


class Launch(NamedTuple):
    """A repeat for the same node must not launch another."""

    cluster: str
    pool: str
    node: str


class Terminate(NamedTuple):
    """Without `ids` there are only the node's credentials to revoke."""

    cluster: str
    pool: str
    node: str
    ids: tuple[str, ...]


ProviderCall = ListInstances | Launch | Terminate


class ProviderEvent(NamedTuple):
    """The answer to `call`: a listing, the one instance launched, or an `error` that leaves it in doubt."""

    call: ProviderCall
    sightings: tuple[Sighting, ...] = ()
    error: str | None = None
