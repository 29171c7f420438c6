"""Checks that a NATS server can hold the stores, makes their streams, and applies changed settings."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from bidwire_requester.store.jetstream import (
    NO_ANSWER,
    NO_RESPONDERS,
    NO_STORAGE,
    JetStreamError,
    Stream,
    request,
    unless,
)
from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MAX_MESSAGE_BYTES

_T = TypeVar("_T")

# Room for an envelope and the headers, which count toward a server's limit.
_NEEDED_PAYLOAD = MAX_MESSAGE_BYTES + 1000
_SMALLEST_BYTES = 2**20
_SHORTEST_NS = 10**8
_DUPLICATE_WINDOW_NS = 120 * 10**9
_RETRY_S = 0.1
_CHANGE_S = 5.0

# A stream of bulk data may take one part in this many of the unreserved storage.
_SHARE = 3

_NOT_ENABLED = 10076
_NO_JETSTREAM = {_NOT_ENABLED, 10039}
_NAME_TAKEN = 10058
_NO_PEERS = 10005
_NOT_CLUSTERED = 10074
# No answer, or a cluster that is incomplete, without a leader, or with the stream offline.
_PASSING = {NO_ANSWER, NO_RESPONDERS, 10004, 10008, 10009, 10118}
# These also occur while servers start or stop, so they are believed only after this many tries.
_DOUBTFUL_TRIES = dict.fromkeys(_NO_JETSTREAM, 10) | {_NO_PEERS: 100, 10023: 100}


async def patiently(call: Callable[[], Awaitable[_T]]) -> _T:
    """Wait out an outage of any length, but turn a refusal into an error that says what to do."""
    tries, previous = 0, None
    while True:
        try:
            return await call()
        except JetStreamError as error:
            tries = tries + 1 if error.number == previous else 1
            previous = error.number
            if error.number in _PASSING:
                if tries == 2:
                    log.warning("waiting for JetStream", cause=error.cause)
            elif tries >= _DOUBTFUL_TRIES.get(error.number, 1):
                raise _explain(error) from None
        await anyio.sleep(_RETRY_S)


def _explain(error: JetStreamError) -> ClusterError:
    if error.number in _NO_JETSTREAM:
        return ClusterError(
            f"the NATS server has no JetStream ({error.cause}): start it with `nats-server -js`, "
            "and enable JetStream for the requester's account",
            "no_jetstream",
        )
    return ClusterError(
        f"JetStream cannot hold Bidwire's streams: {error.cause}. Check that `replicas` is at most the "
        "number of NATS servers, that they have free storage, and that no other stream takes the prefix",
        "store_refused",
    )


async def check_server(connection: Connection) -> None:
    async def ask() -> None:
        try:
            await request(connection, "$JS.API.INFO")
        except JetStreamError as error:
            # A stream has no responder during an election, but JetStream itself always has one.
            if error.number == NO_RESPONDERS:
                raise JetStreamError(error.cause, _NOT_ENABLED) from None
            raise

    await patiently(ask)
    if (limit := connection.client.max_payload) < _NEEDED_PAYLOAD:
        raise ClusterError(
            f"the NATS server at {connection.address} takes messages of at most {limit} bytes: "
            "set its max_payload to the default of 1MB or more",
            "store_refused",
        )


async def provide(stream: Stream, replicas: int, **settings: int | str) -> dict[str, Any]:
    """Make the stream, without limits, or bring it to `replicas` and `settings`. Gives its configuration."""
    if info := await stream.info():
        if replicas > 1 and info.cluster is None:
            # An old server would accept the change, and go on keeping one copy.
            raise JetStreamError("the NATS server is not part of a cluster", _NOT_CLUSTERED)
        return await _change(stream, info.config, num_replicas=replicas, **settings)
    config = {"name": stream.name, "subjects": [stream.subject], "storage": "file", "num_replicas": replicas}
    if made := await unless(stream.call("CREATE", config, _CHANGE_S), _NAME_TAKEN):
        return made.config
    raise JetStreamError(f"another requester is making {stream.name}", NO_ANSWER)


async def provide_unbounded(stream: Stream, replicas: int) -> None:
    """Provide a stream that never drops a message by itself. Format 1 had limits on it."""
    await provide(stream, replicas, max_bytes=-1, max_age=0)


async def provide_bounded(stream: Stream, replicas: int, keep_s: float, keep_bytes: int) -> None:
    """Provide a stream that drops its oldest messages, and leaves most of the storage to the journal."""
    config = await provide(stream, replicas)
    # JetStream reads a limit of zero as no limit.
    age_ns = int(min(max(keep_s * 1e9, _SHORTEST_NS), 2**62)) if keep_s < math.inf else 0
    window_ns = min(age_ns or _DUPLICATE_WINDOW_NS, _DUPLICATE_WINDOW_NS)
    config = await _change(stream, config, max_age=age_ns, duplicate_window=window_ns)

    size = wanted = max(keep_bytes, _SMALLEST_BYTES)
    if config["max_bytes"] == wanted:
        return
    # A client cannot ask a server how much storage it has, only whether it would reserve an amount.
    while size > _SMALLEST_BYTES:
        if changed := await unless(_change(stream, config, max_bytes=size * _SHARE), *NO_STORAGE):
            config = changed
            break
        size = max(size // 2, _SMALLEST_BYTES)
    await _change(stream, config, max_bytes=size)
    if size < wanted:
        log.warning(
            "JetStream has little storage, so less is kept", stream=stream.name, bytes=size, wanted=wanted
        )


async def _change(stream: Stream, config: dict[str, Any], **settings: int | str) -> dict[str, Any]:
    """Whatever else an operator has set on the stream stays."""
    if config | settings == config:
        return config
    return (await stream.call("UPDATE", config | settings, _CHANGE_S)).config
