"""Carries the scaler's calls out with each pool's provider, and hands launched nodes their way in."""

import hashlib
from typing import Protocol
from urllib.parse import urlsplit

import anyio

from bidwire_requester.autoscale.providers import Order, Provider, provider_class
from bidwire_requester.config.settings import Config
from bidwire_requester.provider_calls import Launch, ListInstances, ProviderCall, ProviderEvent, Sighting
from bidwire_shared.model.units import format_duration
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.text import printable
from bidwire_shared.transport.address import Address
from bidwire_shared.wire import clip

_PUBLIC_VARIABLES = ("BIDWIRE_URL", "BIDWIRE_PREFIX")
# A shorter value would blank out parts of ordinary words.
_SHORTEST_SECRET = 6


class CredentialIssuer(Protocol):
    """Gives launched nodes their credentials. Calls may block, may be repeated, and raise `BidwireError`."""

    def admit(self, node: str) -> dict[str, str]:
        """The environment variables with which `bidwire node --name NODE` joins, on any machine."""

    def revoke(self, node: str) -> None:
        """Cut the node off. It need not have been admitted."""


class Driver:
    """The scaler bounds how many calls are under way, and decides when to repeat one."""

    def __init__(self, config: Config, address: Address, issuer: CredentialIssuer | None) -> None:
        self._pools, self._address, self._issuer = config.pools, address, issuer
        self._providers: dict[str, Provider] = {}

    async def answer(self, call: ProviderCall) -> ProviderEvent:
        settings = self._pools[call.pool]
        env = dict(settings.env)
        try:
            with anyio.move_on_after(settings.call_timeout_s):
                sightings = await self._carry_out(call, env)
                told = (each._replace(detail=each.detail and _told(each.detail, env)) for each in sightings)
                return ProviderEvent(call, tuple(told))
            problem = f"no answer within {format_duration(settings.call_timeout_s)} (call_timeout)"
        except Exception as error:  # Whatever a provider or its library raises, scheduling goes on.
            problem = str(error) or type(error).__name__
        return ProviderEvent(call, error=_told(problem, env))

    async def _carry_out(self, call: ProviderCall, env: dict[str, str]) -> list[Sighting]:
        """A launch adds the node's credentials to `env`."""
        settings = self._pools[call.pool]
        if call.pool not in self._providers:
            self._providers[call.pool] = provider_class(settings.provider)(call.cluster, call.pool, settings)
        provider = self._providers[call.pool]
        if isinstance(call, ListInstances):
            return await in_thread(provider.instances)
        if isinstance(call, Launch):
            env |= await self._way_in(call.node, provider.IS_HERE) | settings.env
            token = hashlib.sha256(f"{call.cluster}/{call.node}".encode()).hexdigest()
            arguments = ["node", f"--name={call.node}", *settings.node_flags]
            return [await in_thread(provider.launch, Order(call.node, token, arguments, env))]
        # Each is worth doing though the other fails: one ends the bill, and the other the access.
        try:
            if call.ids:
                await in_thread(provider.terminate, call.node, call.ids)
        finally:
            if self._issuer:
                await in_thread(self._issuer.revoke, call.node)
        return []

    async def _way_in(self, node: str, is_here: bool) -> dict[str, str]:
        """The requester's own credentials never leave its machine."""
        if self._issuer:
            return await in_thread(self._issuer.admit, node)
        if is_here:
            return self._address.node_environment()
        return {"BIDWIRE_URL": str(self._address), "BIDWIRE_PREFIX": self._address.prefix}


def _told(text: str, env: dict[str, str]) -> str:
    """A provider's words, fit for the log and for any client. It may have echoed what it was given."""
    secrets = [value for name, value in env.items() if name not in _PUBLIC_VARIABLES]
    servers = map(urlsplit, Address(env.get("BIDWIRE_URL", "")).servers)
    secrets += [server.password or server.username or "" for server in servers]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "(hidden)")
    return clip(printable(text))
