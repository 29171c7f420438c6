"""Two ends of a stream, on a wire that loses frames as NATS does in an outage."""

import asyncio
import random
from collections import deque

import pytest

from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.streams import Data, End, Frame
from bidwire_shared.transport.stream_link import WINDOW, StreamLink
from bidwire_shared.wire import encode

pytestmark = pytest.mark.anyio


class Wire:
    def __init__(self):
        self.to_b, self.to_a = deque(), deque()
        self.a, self.b = StreamLink(self.to_b.append), StreamLink(self.to_a.append)

    async def carry(self, is_lost=lambda: False):
        for frames, end in (self.to_b, self.b), (self.to_a, self.a):
            for _ in range(len(frames)):
                if (frame := frames.popleft()) and not is_lost():
                    end.hear(frame)
        await asyncio.sleep(0)


async def send(link, count):
    for number in range(count):
        await link.send(Data(b"%d" % number))


async def receive(link, count):
    return [int((await link.receive()).data) for _ in range(count)]


@pytest.mark.parametrize("seed", range(10))
async def test_all_arrives_once_and_in_order_whatever_is_lost(seed):
    wire, rng = Wire(), random.Random(seed)
    both = asyncio.gather(receive(wire.a, 200), receive(wire.b, 300), send(wire.b, 200), send(wire.a, 300))
    for _ in range(20_000):
        loss = rng.choice([0, 0, 0.3, 1])
        await wire.carry(lambda loss=loss: rng.random() < loss)
        if rng.random() < 0.2:
            rng.choice([wire.a, wire.b]).beat()
        if both.done():
            break
    assert both.result()[:2] == [list(range(200)), list(range(300))]


async def test_a_sender_waits_for_its_reader_and_repeats_nothing_meanwhile():
    wire = Wire()
    sending, sizes = asyncio.create_task(send(wire.a, 100)), []
    for _ in range(10):
        wire.a.beat()
        wire.b.beat()
        await asyncio.sleep(0)
        sizes.append(len(wire.to_b))
        await wire.carry()
    assert (sizes, sending.done()) == ([1 + WINDOW] + [1] * 9, False)
    reading = asyncio.create_task(receive(wire.b, 100))
    while not reading.done():
        await wire.carry()
    assert reading.result() == list(range(100))


async def test_an_end_that_ignores_the_window_is_held_to_it():
    link = StreamLink(lambda _: None)
    for seq in range(1000):
        link.hear(encode(Frame(seq, Data(b"%d" % seq))))
    link.hear(b"\xc1 not a frame")
    link.hear(encode(Frame(reset=End(None, "why", "the cause"))))
    assert await receive(link, WINDOW) == list(range(WINDOW))
    for call in link.receive(), link.send(Data(b"")):
        with pytest.raises(ClusterError, match="the cause"):
            await call
