"""The owners: their shares, holdings, hours and storage."""

from datetime import datetime

from bidwire.web.routing import Routes
from bidwire.web.site import Site
from bidwire_shared.protocol.admin_views import Storage
from bidwire_shared.protocol.owner_views import OwnerUsage, UserView

routes = Routes()


@routes.get("/users")
async def users(site: Site) -> list[UserView]:
    """As `bidwire users`."""
    return await site.client.users()


@routes.get("/usage")
async def usage(site: Site, since: datetime | None = None, until: datetime | None = None) -> list[OwnerUsage]:
    """As `bidwire usage --by owner`."""
    return await site.client.usage(since=since, until=until, by="owner")


@routes.get("/storage")
async def storage(site: Site) -> Storage:
    """As `bidwire storage`."""
    return await site.client.storage()
