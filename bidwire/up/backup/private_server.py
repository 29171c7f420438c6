"""Serves the store of a cluster that is not running, to this process alone."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from bidwire.home.folder import home
from bidwire.local.nats.accounts import new_password
from bidwire.local.nats.nats_server import NatsServer
from bidwire.local.nats.programs import lasting_server
from bidwire.up.ownership import end_servers
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import Credentials


@contextlib.contextmanager
def private_server(folder: Path) -> Iterator[Address]:
    """`folder` is the cluster's, and the caller holds its lock."""
    if os.geteuid() == 0 and (owner := home().stat().st_uid):
        raise ClusterError(
            f"{home()} belongs to uid {owner}, who could not use files that root made: do this as that user"
        )
    lasting_server(on_network=False)
    password, access = new_password(), folder / "private.conf"
    # The account's name is that of the store's folder.
    user = f'{{ user: "store", password: "{password}" }}'
    write_whole(access, f"accounts {{ STORE {{ jetstream: enabled, users: [{user}] }} }}\n".encode())
    server = NatsServer(folder / "nats", access)
    try:
        server.start()
        yield Address(server.url, credentials=Credentials(user="store", password=password))
    finally:
        end_servers(folder)
        server.kill()
        for path in (access, server.log_path):
            path.unlink(missing_ok=True)
