"""Who the caller is, and links for downloads."""

import os

from bidwire.web.routing import Routes
from bidwire.web.site import Site
from bidwire_shared.protocol.dashboard_views import Census
from bidwire_shared.protocol.views import View

routes = Routes()


class Session(View):
    """`folder` is where a submitted job's relative paths start."""

    identity: str
    admin: bool
    cluster: str
    folder: str
    census: Census


class Link(View):
    url: str


@routes.get("/session")
async def session(site: Site) -> Session:
    """Whose credentials the server has, and how much their cluster holds."""
    client, address = site.client, site.client.channel.address
    folder = os.fsencode(os.getcwd()).decode(errors="replace")
    return Session(client.identity, address.admin, str(address), folder, await client.census())


@routes.post("/links")
async def sign_link(site: Site, url: str) -> Link:
    """An address of this API that needs no token for a minute."""
    return Link(site.token.link(url))
