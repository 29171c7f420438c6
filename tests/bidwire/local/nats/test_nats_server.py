import shutil

import nats
import pytest

from bidwire_shared.errors import ClusterError
from tests.nats_server import NatsServer


@pytest.mark.anyio
async def test_a_killed_server_comes_back_with_its_port_and_its_streams(nats_server):
    url = nats_server.url
    async with await nats.connect(url) as client:
        # The whole disk: a stream's bound must not have to fit in what is free.
        await client.jetstream().add_stream(
            name="kept", subjects=["kept"], max_bytes=shutil.disk_usage(nats_server.folder).total
        )
        await client.jetstream().publish("kept", b"record")
    nats_server.kill()
    nats_server.start()
    async with await nats.connect(url) as client:
        assert (await client.jetstream().get_msg("kept", 1)).data == b"record"


def test_a_port_in_use_is_reported_in_the_servers_words(nats_server, tmp_path):
    with pytest.raises(ClusterError, match="address already in use"):
        NatsServer(tmp_path, nats_server.port).start()
