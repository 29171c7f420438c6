"""What the handlers of one server share."""

from typing import NamedTuple

from bidwire.client.dashboard_client import DashboardClient
from bidwire.web.guard import Token
from bidwire.web.stored_folders import StoredFolders


class Site(NamedTuple):
    client: DashboardClient
    token: Token
    folders: StoredFolders
