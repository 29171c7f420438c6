"""The client against a real NATS server and a requester that follows a script."""

import asyncio
import contextlib
import os
import socket
from datetime import UTC, datetime

import msgspec
import pytest

import bidwire
from bidwire import AsyncClient, ClusterError, InputError
from bidwire.client.arguments import batches, task_ranges
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol import api
from bidwire_shared.protocol.messages import LogChunk
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.protocol.views import JobStatus, LogPage, Receipt
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def scripted_requester(url, script):
    """`script` turns each request into a list of parts. Yields the requests heard."""
    connection, heard = Connection(Address(url)), []

    async def answer(message):
        heard.append(msgspec.msgpack.decode(message.data, type=api.Request))
        for part in script(heard[-1]):
            await connection.publish(message.reply, part if isinstance(part, bytes) else encode(part))

    await connection.open()
    await connection.subscribe(Subjects().admin("*"), answer)
    try:
        yield heard
    finally:
        await connection.close()


def whole(view):
    return [api.Part(0, 1, encode(view), failed=isinstance(view, api.Failure))]


def receipts(request):
    return whole([Receipt(job.id) for job in request.jobs])


async def test_an_answer_is_joined_from_its_parts_whatever_else_arrives(nats_server):
    def script(request):
        data = encode([Receipt(request.jobs[0].id, "too big")])
        return [api.Part(1, 2, data[5:]), b"\xc1", api.Part(1, 2, data[5:]), api.Part(0, 2, data[:5])]

    async with scripted_requester(nats_server.url, script), AsyncClient(nats_server.url) as client:
        assert (await client.submit(["true"])).never_fits == "too big"


async def test_an_unanswered_submission_is_sent_again_as_the_same_job(nats_server):
    mishaps = [[], *(whole(api.Failure(code, "not now", False)) for code in ("unavailable", "busy"))]
    async with (
        scripted_requester(nats_server.url, lambda r: mishaps.pop(0) if mishaps else receipts(r)) as heard,
        AsyncClient(nats_server.url) as client,
    ):
        job = await client.submit(["true"])
    assert [request.jobs[0].id for request in heard] == [job.id] * 4
    assert len(bytes.fromhex(job.id)) == 8


async def test_a_submission_that_may_have_landed_names_its_job(nats_server):
    async with (
        scripted_requester(nats_server.url, lambda _: []) as heard,
        AsyncClient(nats_server.url, patience_s=1) as client,
    ):
        with pytest.raises(ClusterError, match="does not answer") as caught:
            await client.submit(["true"])
    assert heard[0].jobs[0].id in str(caught.value)


async def test_a_server_without_a_requester_is_named_even_to_a_caller_that_would_wait(nats_server):
    async with AsyncClient(nats_server.url, patience_s=0.3) as client:
        with pytest.raises(ClusterError, match=f"{nats_server.url} has no requester"):
            await client.wait("sweep", timeout=0)


async def test_a_closed_port_is_named_without_its_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        async with AsyncClient(f"nats://me:secret@{place}") as client:
            with pytest.raises(ClusterError, match=place) as caught:
                await client.nodes()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("answer", "error", "code"),
    [
        (api.Failure("unknown_job", "no such job", by_caller=True), InputError, "unknown_job"),
        (api.Failure("full", "the queue is full", by_caller=False), ClusterError, "full"),
        ("something else", ClusterError, "bad_answer"),
    ],
)
async def test_a_refusal_keeps_its_kind_and_code(nats_server, answer, error, code):
    async with (
        scripted_requester(nats_server.url, lambda _: whole(answer)),
        AsyncClient(nats_server.url) as c,
    ):
        with pytest.raises(error) as caught:
            await c.status("sweep")
    assert caught.value.code == code


async def test_repeated_and_overlapping_chunks_give_each_byte_once(nats_server):
    def chunk(offset, data, number=1):
        return LogChunk("j", 0, number, "stdout", offset, data)

    pages = {
        0: LogPage([chunk(0, b"abc"), chunk(0, b"ab"), chunk(1, b"bcde")], 1, more=True, ended=False),
        1: LogPage([chunk(3, b"de"), chunk(9, b"z"), chunk(0, b"new", 2)], 2, more=False, ended=True),
    }
    summary = "j", "", "me", "running", {}, datetime.now(UTC), None, 1, "batch"
    status = JobStatus(*summary, reason=None, spec=JobSpec(("true",)), tasks=[])

    def script(request):
        return whole(pages[request.cursor] if isinstance(request, api.ReadLogs) else status)

    async with (
        scripted_requester(nats_server.url, script),
        AsyncClient(nats_server.url) as client,
    ):
        pieces = [(o.attempt, o.data, o.missed) async for o in bidwire.AsyncJob(client, "j").logs()]
    assert pieces == [(1, b"abc", 0), (1, b"de", 0), (1, b"z", 4), (2, b"new", 0)]


async def test_many_jobs_travel_in_few_requests_and_none_if_one_is_bad(nats_server):
    async with scripted_requester(nats_server.url, receipts) as heard, AsyncClient(nats_server.url) as client:
        with pytest.raises(InputError):
            await client.submit_many([["true"], {"command": "true", "memory": "8"}])
        assert heard == []
        jobs = await client.submit_many([["true"]] * 1001)
    assert [len(request.jobs) for request in heard] == [1000, 1]
    assert len({job.id for job in jobs}) == 1001


async def test_closing_a_client_ends_its_calls(nats_server):
    asked = asyncio.Event()
    async with scripted_requester(nats_server.url, lambda _: asked.set() or []):
        async with AsyncClient(nats_server.url) as client:
            call = asyncio.create_task(client.nodes())
            await asked.wait()
        with pytest.raises(ClusterError, match="closed"):
            await call


def test_a_blocking_client_refuses_calls_that_would_hang(monkeypatch):
    with bidwire.Client("nats://127.0.0.1:1") as client, monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        with pytest.raises(ClusterError, match="fork"):
            client.nodes()
    with pytest.raises(ClusterError, match="closed"):
        client.nodes()


def test_large_jobs_are_split_to_fit_a_message():
    split = list(batches(["x" * 200_000] * 10))
    assert sum(map(len, split)) == 10
    assert all(len(encode(batch)) < MAX_MESSAGE_BYTES for batch in split)


@pytest.mark.parametrize(
    ("tasks", "ranges"),
    [
        (0, ((0, 1),)),
        ("3, 10-20,12,21", ((3, 4), (10, 22))),
        (range(5, 1_000_000), ((5, 1_000_000),)),
        ([4, 2, 3, 9], ((2, 5), (9, 10))),
    ],
)
def test_tasks_are_chosen_by_index_text_or_range(tasks, ranges):
    assert task_ranges(tasks) == ranges


@pytest.mark.parametrize(
    "tasks", ["", "1,", "5-2", "-1", "x", "1000000", "9" * 5000, [], range(0), -1, 1.5, range(0, 30_000, 2)]
)
def test_a_bad_choice_of_tasks_is_refused(tasks):
    with pytest.raises(InputError):
        task_ranges(tasks)
