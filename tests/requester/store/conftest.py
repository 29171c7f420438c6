import pytest

from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from tests.nats_cluster import custom_server, nats_cluster  # noqa: F401


@pytest.fixture
async def connect():
    """Opens connections, and closes them after the test."""
    opened = []

    async def open_one(server):
        opened.append(Connection(Address(server.url)))
        await opened[-1].open()
        return opened[-1]

    yield open_one
    for connection in opened:
        await connection.close()


@pytest.fixture
async def connection(nats_server, connect):
    return await connect(nats_server)
