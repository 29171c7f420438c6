"""Nodes, and who holds them now and over time."""

from bidwire.web.routing import Routes
from bidwire.web.site import Site
from bidwire_shared.protocol import api
from bidwire_shared.protocol.dashboard_views import ClusterMap, NodeDetail, Timeline
from bidwire_shared.protocol.node_views import NodeView, PoolView

routes = Routes()


@routes.get("/cluster")
async def cluster(site: Site) -> ClusterMap:
    """Every node and GPU, and the jobs that hold them."""
    return await site.client.cluster_map()


@routes.get("/cluster/timeline")
async def timeline(site: Site, span: api.Span = "1h") -> Timeline:
    """What each owner held, and how many tasks waited, over the last `span`."""
    return await site.client.timeline(span)


@routes.get("/nodes")
async def nodes(site: Site) -> list[NodeView]:
    """As `bidwire nodes`."""
    return await site.client.nodes()


@routes.get("/pools")
async def pools(site: Site) -> list[PoolView]:
    """As `bidwire pools`."""
    return await site.client.pools()


@routes.post("/nodes/{node:path}/drain")
async def drain(site: Site, node: str, evict: bool = False) -> NodeView:
    """Give a node no new tasks. `evict` queues its running ones again. For admins."""
    return await site.client.drain(node, evict=evict)


@routes.post("/nodes/{node:path}/resume")
async def resume(site: Site, node: str) -> NodeView:
    """Give a drained node tasks again. For admins."""
    return await site.client.resume(node)


@routes.get("/nodes/{node:path}")
async def node(site: Site, node: str) -> NodeDetail:
    """One node, and the jobs that hold it."""
    return await site.client.node(node)
