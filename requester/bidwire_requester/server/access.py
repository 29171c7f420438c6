"""Keeps the leader in step with the access list of `bidwire up`, which also changes while none leads."""

import asyncio
from collections.abc import Callable, Sized
from typing import NoReturn, Protocol

from bidwire_requester.autoscale.driver import CredentialIssuer
from bidwire_requester.registry import Registry
from bidwire_requester.state_machine import Call
from bidwire_shared.errors import BidwireError
from bidwire_shared.protocol.api import AccessChanged
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.runtime.ticks import next_tick

_REVIEW_S = 1.0


class AccessList(Protocol):
    @property
    def pending(self) -> list[AccessChanged]:
        """The changes that the journal may not have yet, oldest first."""

    @property
    def due(self) -> Sized:
        """Those whom `expire` would cut off."""

    @property
    def token_nodes(self) -> frozenset[str]:
        """The names of the nodes that were given a token."""


class Issuer(CredentialIssuer, Protocol):
    """Calls may block, and raise `BidwireError`."""

    def access_list(self) -> AccessList: ...

    def expire(self) -> None:
        """Cut off those whose tokens have expired."""

    def mark_delivered(self, changes: list[AccessChanged]) -> None: ...


class AccessWatch:
    """Make it before any node is heard: what is pending then goes first, so no revoked job can start."""

    def __init__(self, issuer: Issuer, registry: Registry, put: Callable[[Call], None]) -> None:
        self._issuer, self._registry, self._put = issuer, registry, put
        self._sent: dict[AccessChanged, asyncio.Future[object]] = {}
        self._take(issuer.access_list())

    async def run(self) -> NoReturn:
        said = ""
        while True:
            try:
                if self._sent:
                    await asyncio.wait(self._sent.values())
                    sent, self._sent = self._sent, {}
                    for answer in sent.values():
                        if isinstance(error := answer.result(), BidwireError):
                            raise error
                    await in_thread(self._issuer.mark_delivered, list(sent))
                self._take(access := self._issuer.access_list())
                if access.due:
                    await in_thread(self._issuer.expire)
                said = ""
            except BidwireError as error:
                if error.message != said:
                    log.warning("cannot keep up with the access list", cause=(said := error.message))
            await next_tick(_REVIEW_S)

    def _take(self, access: AccessList) -> None:
        self._registry.token_nodes = access.token_nodes
        for change in access.pending:
            self._sent[change] = answered = asyncio.get_running_loop().create_future()
            self._put(Call(answered, subject_id(change.by), change, admin=True))
