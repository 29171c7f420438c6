"""A NATS connection that fails quickly at first and never gives up afterwards."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Callable
from pathlib import Path

from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError
from nats.errors import MaxPayloadError, SecureConnWantedError

from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.runtime.ticks import to_next_tick_s
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.credentials import Credentials, connect_options
from bidwire_shared.transport.nats_client import Handler, NatsClient
from bidwire_shared.transport.server_proof import holder_of, still_listens, vouched_authority

_CONNECT_S = 3.0
_RETRY_S = 0.25
# Waiting does not mend a refusal, and each try costs the server a handshake and a line of its log.
_REFUSED_RETRY_S = 5.0
# A server that reloads its users turns away whoever is in the middle of connecting, as if refused.
_RELOAD_PAUSES_S = (0.02, 0.06, 0.2)
_CLOCK_SKEW_S = 60.0
_PING_S = 5
_WATCH_S = 1.0
_BACKLOG_BYTES = 2 * 2**20
_BACKLOG_POLL_S = 0.005

# The way in which nats-py starts TLS makes asyncio print this on stderr at the end of each connection.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))


class _Unproved(NatsError):
    """Something answers at the address, but has not shown that it is the cluster's server."""


class Connection:
    """Keeps subscriptions alive across outages, by making a new client for each connection.

    The client's own reconnecting is off: it closes for good on most server errors, and it would send
    a stale journal write from its buffer. Nothing is buffered here, since every sender repeats itself.
    A handler that is running when its client closes is cancelled.

    `refusal` is set while the server turns away the credentials, or has forbidden them a subject.
    One that `insists` believes a refusal only when it is repeated.
    """

    def __init__(
        self,
        address: Address,
        inbox: str = "_INBOX",
        on_connect: Callable[[], None] = lambda: None,
        on_trouble: Callable[[str], None] = lambda _: None,
        insists: bool = True,
    ) -> None:
        address.check()
        self.address = address
        self.client = NatsClient()
        self.refusal: ClusterError | None = None
        self._inbox = inbox
        self._insists = insists
        self._on_connect = on_connect
        self._on_trouble = on_trouble
        self._handlers: dict[str, Handler] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._servers = address.servers
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = asyncio.Event()
        self._keeping: asyncio.Task[None] | None = None

    @property
    def server(self) -> str:
        """The one in use, or the last that was tried."""
        return self._servers[-1]

    def ends(self) -> tuple[str, str]:
        """This machine's address and the server's, on the last connection. Empty before the first."""
        return self.client.ends

    async def open(self, patient: bool = False) -> None:
        """Connect, or raise `ClusterError`. A `patient` caller waits for the server instead."""
        await (self._connect_patiently() if patient else self._connect())
        self._keeping = asyncio.create_task(self._keep())

    async def close(self) -> None:
        """Send what is queued, and disconnect. That goes on even if the caller is cancelled."""
        if self._keeping:
            self._keeping.cancel()
            self._keeping = None
            self._discard(self.client)
        if self._closing:
            await asyncio.wait(self._closing)

    async def subscribe(self, subject: str, handler: Handler) -> None:
        """Listen now and after every outage. It replaces an earlier handler of the same subject."""
        await self.unsubscribe(subject)
        self._handlers[subject] = handler
        if self.client.is_connected:
            self._subscriptions[subject] = await self.client.listen(subject, handler)

    async def unsubscribe(self, subject: str) -> None:
        """It never waits, so it is safe in a cancelled task."""
        self._handlers.pop(subject, None)
        if subscription := self._subscriptions.pop(subject, None):
            with contextlib.suppress(NatsError, OSError):
                await subscription.unsubscribe()

    async def publish(self, subject: str, data: bytes, reply: str = "") -> None:
        """Like `send`, but it waits while the server is slow to take what was sent."""
        # The client's own wait for this swallows cancellation, and it offers no event to wait on.
        while self.client.is_connected and self.client.unsent_bytes > _BACKLOG_BYTES:  # noqa: ASYNC110
            await asyncio.sleep(_BACKLOG_POLL_S)
        self.send(subject, data, reply)

    def send(self, subject: str, data: bytes, reply: str = "") -> None:
        """Send if connected, else drop."""
        try:
            self.client.send(subject, data, reply)
        except MaxPayloadError:
            self._on_trouble(f"dropped a message of {len(data)} bytes, which is over the server's limit")
        except (NatsError, OSError):
            pass

    async def _keep(self) -> None:
        while True:
            # A client that closes with data still unsent can hang or fail before it tells anyone.
            while self.client.is_connected:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(to_next_tick_s(_WATCH_S)):
                        await self._closed.wait()
            self._on_trouble(f"lost the connection to {self.address}")
            await self._connect_patiently()

    async def _connect_patiently(self) -> None:
        said = ""
        while True:
            try:
                return await self._connect()
            except BidwireError as error:
                if error.message != said:
                    said = error.message
                    self._on_trouble(said)
                pause_s = _RETRY_S if error.code == "unreachable" else _REFUSED_RETRY_S
            await asyncio.sleep(pause_s)

    async def _connect(self) -> None:
        failures = []
        for _ in range(len(self._servers)):
            # The server in use goes to the back, so that it is the last to be tried once it fails.
            self._servers.append(self._servers.pop(0))
            try:
                return await self._connect_past_reloads(self.server)
            except (NatsError, OSError, ValueError) as error:
                failures.append(_explain(error, self.address))
        # What a server that answered said tells more than another's silence.
        failure = min(failures, key=lambda failure: failure.code == "unreachable")
        if failure.code == "refused":
            self.refusal = failure
        raise failure

    async def _connect_past_reloads(self, server: str) -> None:
        for pause_s in _RELOAD_PAUSES_S if self._insists else ():
            try:
                return await self._connect_to(server)
            except (NatsError, OSError) as error:
                if not _was_turned_away(error):
                    raise
            await asyncio.sleep(pause_s)
        return await self._connect_to(server)

    async def _credentials_for(self, server: str, client: NatsClient) -> Credentials:
        """Raises unless the server is bound to prove itself before `client` sends anything."""
        credentials = self.address.credentials_for(server)
        if self.address.server_folder is None:
            return credentials
        if pid := holder_of(server, Path(self.address.server_folder)):
            client.is_own_server = lambda: still_listens(pid, server)
        if pid or credentials.wants_tls:
            return credentials
        async with asyncio.timeout(_CONNECT_S):
            if authority := await vouched_authority(server, credentials.password or ""):
                return credentials.trusting(authority)
        raise _Unproved

    async def _connect_to(self, server: str) -> None:
        client, closed = NatsClient(), asyncio.Event()
        credentials = await self._credentials_for(server, client)
        first_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

        async def on_error(error: Exception) -> None:
            if client is self.client:
                if "permissions violation" in str(error):
                    self.refusal = _explain(error, self.address)
                    self._on_trouble(self.refusal.message)
                else:
                    self._on_trouble(f"NATS: {str(error) or repr(error)}")
            elif not first_error.done():
                first_error.set_result(error)

        async def on_closed() -> None:
            closed.set()

        connecting = asyncio.create_task(
            client.connect(
                server,
                error_cb=on_error,
                closed_cb=on_closed,
                allow_reconnect=False,
                pending_size=-1,
                ping_interval=_PING_S,
                inbox_prefix=self._inbox,
                **connect_options(credentials),
            )
        )
        # On a refused port the client retries by itself for minutes, and tells only `on_error`.
        either: list[asyncio.Future[None] | asyncio.Future[Exception]] = [connecting, first_error]
        try:
            await asyncio.wait(either, timeout=_CONNECT_S, return_when=asyncio.FIRST_COMPLETED)
            if not connecting.done():
                raise first_error.result() if first_error.done() else TimeoutError
            connecting.result()
        except BaseException:
            connecting.cancel()
            self._discard(client)
            raise
        self.client, self._closed, self.refusal = client, closed, None
        for subject, handler in list(self._handlers.items()):
            self._subscriptions[subject] = await client.listen(subject, handler)
        self._on_connect()

    def _discard(self, client: NatsClient) -> None:
        """Close a client in a task of its own, which a caller's cancellation does not reach."""

        async def close() -> None:
            with contextlib.suppress(NatsError, OSError):
                async with asyncio.timeout(_CONNECT_S):
                    await client.close()

        task = asyncio.create_task(close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


async def try_entering(address: Address, insists: bool = True) -> None:
    """Connect and leave again, or raise what stood in the way."""
    connection = Connection(address, insists=insists)
    try:
        await connection.open()
    finally:
        await connection.close()


def _was_turned_away(error: Exception) -> bool:
    if isinstance(error, ConnectionError | ssl.SSLEOFError):
        return not isinstance(error, ConnectionRefusedError)
    return any(words in str(error).lower() for words in ("authorization violation", "empty response", "eof"))


def _explain(error: Exception, address: Address) -> ClusterError:
    cause = str(error).removeprefix("nats: ") or "it did not answer"
    cluster = f"the cluster at {address}"
    these = f"the credentials in {address.source}" if address.source else "these credentials"
    if "authorization violation" in cause.lower():
        if not (address.credentials_for(address.servers[0]).has_proof or address.credentials.cert):
            advice = "ask its admin for a token from `bidwire invite`, or give --credentials"
            return ClusterError(f"{cluster} refuses anonymous connections: {advice}", "refused")
        if address.expires_at and address.expires_at <= time.time() + _CLOCK_SKEW_S:
            when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(address.expires_at))
            advice = f"they expired at {when}. Ask for a new token from `bidwire renew`, and `bidwire join`"
        else:
            advice = (
                "they were revoked or renewed, or are wrong for this cluster."
                " Ask for a new token from `bidwire invite`, and `bidwire join`"
            )
        return ClusterError(f"{cluster} refuses {these}: {advice}", "refused")
    if "permissions violation" in cause:
        advice = "check that their name, their admin setting and the prefix are what the server allows"
        return ClusterError(f"{cluster} does not let {these} do this ({cause}): {advice}", "forbidden")
    if isinstance(error, _Unproved):
        advice = (
            "check that the cluster is up. With a token of Bidwire 0.1, have the head upgraded and restarted,"
            " and `bidwire join` with what `bidwire invite` prints then"
        )
        doubt = f"the server at {address} has not proved that it is the cluster's, so nothing was sent to it"
        return ClusterError(f"{doubt}: {advice}", "untrusted")
    if isinstance(error, SecureConnWantedError):
        advice = "check the address, and that the cluster is up"
        if address.is_loopback:
            advice += ". A NATS of your own on the port that `bidwire up` last had needs another BIDWIRE_HOME"
        return ClusterError(f"{cluster} offers no TLS, so nothing was sent to it: {advice}", "no_tls")
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = (
            "check the address and this machine's clock, and use a token from this cluster's"
            " `bidwire invite`, or credentials whose `ca` is its authority"
        )
        doubt = f"has a certificate that is not trusted ({error.verify_message.rstrip('.')})"
        return ClusterError(f"{cluster} {doubt}, so nothing was sent to it: {advice}", "untrusted")
    if isinstance(error, ConnectionRefusedError):
        cause = "nothing listens there. Check the address, or start it with `bidwire up` on its machine"
    return ClusterError(f"cannot reach {cluster}: {cause}", "unreachable")
