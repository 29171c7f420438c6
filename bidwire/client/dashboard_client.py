"""The client of `bidwire web`: every call of `AsyncClient`, and those that only a dashboard needs."""

from bidwire.client.arguments import checked_name
from bidwire.client.async_client import AsyncClient
from bidwire.client.channel import Channel
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import BidEvent, BidPage
from bidwire_shared.protocol.dashboard_views import (
    Census,
    ClusterMap,
    JobRows,
    NodeDetail,
    Rankings,
    Timeline,
)


class DashboardClient(AsyncClient):
    @property
    def channel(self) -> Channel:
        return self._channel

    async def census(self) -> Census:
        return await self._channel.ask(api.GetCensus(), Census)

    async def node(self, node: str) -> NodeDetail:
        return await self._channel.ask(api.GetNode(checked_name("node", node)), NodeDetail)

    async def cluster_map(self) -> ClusterMap:
        return await self._channel.ask(api.GetClusterMap(), ClusterMap)

    async def timeline(self, span: api.Span) -> Timeline:
        return await self._channel.ask(api.GetTimeline(span), Timeline)

    async def find_jobs(self, request: api.FindJobs) -> JobRows:
        return await self._channel.ask(request, JobRows)

    async def find_bids(self, request: api.ReadBids) -> list[BidEvent]:
        return (await self._channel.ask(request, BidPage)).events

    async def rankings(self, job: str, nodes: list[str], at: float) -> Rankings:
        return await self._channel.ask(api.RankNodes(checked_name("job", job), nodes, at), Rankings)
