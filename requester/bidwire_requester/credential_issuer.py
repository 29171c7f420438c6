"""How a requester gets credentials for the nodes that it launches."""

from typing import Protocol


class CredentialIssuer(Protocol):
    """Both calls may block, are safe to repeat, and raise `BidwireError`."""

    def admit(self, node: str) -> dict[str, str]:
        """The environment variables with which `bidwire node --name NODE` joins, on any machine."""

    def revoke(self, node: str) -> None:
        """Cut the node off. It need not have been admitted."""
