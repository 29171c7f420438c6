"""The client's calls that concern no one job: nodes, pools, storage, secrets and the audit log."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Literal, get_args, overload

from bidwire.client.arguments import checked_client, checked_name, epoch_seconds, whole_number
from bidwire.client.channel import Channel
from bidwire_shared.errors import InputError
from bidwire_shared.model.node_description import parse_labels
from bidwire_shared.model.secrets import check_secret
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol import api
from bidwire_shared.protocol.admin_views import AuditEntry, Finding, SecretView, Storage
from bidwire_shared.protocol.node_views import NodeView, PoolView, UsageView
from bidwire_shared.protocol.owner_views import OwnerUsage, UserView
from bidwire_shared.wire import MAX_AMOUNT

Period = Literal["hour", "day", "week", "month", "all"]
USAGE_BY = (*get_args(Period), "owner")


class ClusterCalls:
    """A part of `AsyncClient`."""

    _channel: Channel

    async def storage(self) -> Storage:
        """Who and what holds the store. The first call may take the cluster a while, to count the files."""
        return await self._channel.ask(api.GetStorage(), Storage, wait_s=api.MAX_WAIT_S)

    async def nodes(self) -> list[NodeView]:
        return await self._channel.ask(api.ListNodes(), list[NodeView])

    async def pools(self) -> list[PoolView]:
        return await self._channel.ask(api.ListPools(), list[PoolView])

    async def users(self) -> list[UserView]:
        """Each owner's share, holdings and queue."""
        return await self._channel.ask(api.ListUsers(), list[UserView])

    @overload
    async def usage(
        self,
        *,
        since: datetime | None = ...,
        until: datetime | None = ...,
        by: Period = ...,
        pool: str | None = ...,
    ) -> list[UsageView]: ...

    @overload
    async def usage(
        self,
        *,
        since: datetime | None = ...,
        until: datetime | None = ...,
        by: Literal["owner"],
        pool: str | None = ...,
    ) -> list[OwnerUsage]: ...

    async def usage(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        by: Period | Literal["owner"] = "all",
        pool: str | None = None,
    ) -> list[UsageView] | list[OwnerUsage]:
        """The hours of launched instances, by period and pool; or of each owner's tasks, on any node."""
        if by not in USAGE_BY:
            raise InputError(f"`by` must be one of {', '.join(USAGE_BY)}, not {by!r}")
        start, end = epoch_seconds("`since`", since), epoch_seconds("`until`", until)
        if start is not None and end is not None and start > end:
            raise InputError(f"the report would end ({until}) before it starts ({since}): swap the two")
        pool = None if pool is None else checked_name("pool", pool)
        if by == "owner":
            return await self._channel.ask(api.GetOwnerUsage(start, end, pool), list[OwnerUsage])
        return await self._channel.ask(api.GetUsage(start, end, by, pool), list[UsageView])

    async def drain(self, node: str, *, evict: bool = False) -> NodeView:
        """Give the node no new tasks. `evict` queues its running ones again, at no cost in retries."""
        return await self._channel.ask(api.Drain(checked_name("node", node), evict), NodeView)

    async def resume(self, node: str) -> NodeView:
        return await self._channel.ask(api.Resume(checked_name("node", node)), NodeView)

    async def label(
        self, node: str, labels: Mapping[str, str] | None = None, *, remove: Iterable[str] = ()
    ) -> NodeView:
        """The changes last until the node's agent is started with another value for that label."""
        added = parse_labels({str(key): str(value) for key, value in (labels or {}).items()})
        removed = parse_labels(dict.fromkeys([remove] if isinstance(remove, str) else remove, ""))
        if both := added.keys() & removed:
            raise InputError(f"the label {quoted(min(both))} is both set and removed: keep one")
        changes = dict.fromkeys(removed) | added
        return await self._channel.ask(api.Label(checked_name("node", node), changes), NodeView)

    async def forget(self, node: str) -> NodeView:
        """Remove a dead node, and give it as it was. Its tasks count as lost, and its name is free again."""
        return await self._channel.ask(api.Forget(checked_name("node", node)), NodeView)

    async def audit(
        self, *, limit: int | None = None, since: datetime | None = None, by: str | None = None
    ) -> list[AuditEntry]:
        """The last changes, oldest first. Only an admin sees those that do not concern the caller."""
        limit = MAX_AMOUNT if limit is None else whole_number("`limit`", limit, 1, MAX_AMOUNT)
        request = api.GetAudit(limit, epoch_seconds("`since`", since) or 0, checked_client(by))
        return await self._channel.ask(request, list[AuditEntry])

    async def doctor(self) -> list[Finding]:
        """A cluster that cannot be reached is a finding too, and no error."""
        from bidwire.client.doctor import diagnose

        return await diagnose(self._channel)

    async def secret_set(self, name: str, value: str) -> None:
        """Store a secret, which the caller's jobs get as a variable by naming it in `secrets`."""
        check_secret(name, value)
        await self._channel.ask(api.SetSecret(name, value), type(None))

    async def secret_list(self) -> list[SecretView]:
        return await self._channel.ask(api.ListSecrets(), list[SecretView])

    async def secret_rm(self, name: str) -> None:
        if name not in [secret.name for secret in await self.secret_list()]:
            raise InputError(f"you have no secret {quoted(name)}: see `bidwire secret list`", "not_found")
        await self._channel.ask(api.RemoveSecret(name), type(None))
