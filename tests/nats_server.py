"""A nats-server that a test can kill, and start again on the same port and store."""

from bidwire.local.nats import nats_server


class NatsServer(nats_server.NatsServer):
    def __init__(self, folder, port=0, durable=True, access=None):
        super().__init__(folder, access)
        self.port, self._durable = port, durable

    def start(self):
        self.launch(sync=self._durable)
        self.wait_ready()
