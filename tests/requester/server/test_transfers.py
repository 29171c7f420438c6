"""Files through a requester's `Transfers` and a real NATS server.

`files_1.txt` is a small store of files, a subject and a message in hex on each line. It must never change.
"""

# ruff: noqa: F811

import asyncio
import contextlib
import os
import random
import time
from pathlib import Path

import pytest

from bidwire_requester.retention import files as file_rules
from bidwire_requester.state.records import ResultsFetched
from bidwire_requester.store.jetstream import Stream
from bidwire_requester.store.provision import provide
from bidwire_shared.files import transfer_link
from bidwire_shared.protocol.transfer import CHUNK_BYTES, CheckSize, Result, Upload
from bidwire_shared.wire import encode
from tests.file_servers import read_files
from tests.nats_cluster import custom_server, nats_cluster, until  # noqa: F401
from tests.requester.server.transfer_rig import (
    MIB,
    SUBJECTS,
    Cut,
    Rig,
    cut_after,
    refused,
    rig,  # noqa: F401
)
from tests.requester.store.rig import lose_next_ack

pytestmark = pytest.mark.anyio


async def test_files_of_any_size_come_back_and_are_stored_once(rig):
    head = rig.archive(0).size
    for size in 0, CHUNK_BYTES - head, CHUNK_BYTES - head + 1, 3 * MIB:
        sha256 = await rig.client.send(rig.archive(size))
        rig.add_job("job", sha256)
        assert await rig.read(rig.a, Upload("job", sha256)) == random.Random(0).randbytes(size)
    before = await rig.stream.state()
    assert await rig.client.send(rig.archive(3 * MIB)) == sha256
    after = await rig.stream.state()
    assert after.bytes <= before.bytes and after.last_seq == before.last_seq + 1


async def test_an_archive_of_many_chunks_from_the_last_release_is_taken_and_served(rig):
    sha256 = await rig.client.send(rig.archive(2 * MIB, whole=True))
    rig.add_job("job", sha256)
    await rig.a.send(rig.archive(2 * MIB, whole=True), Result("job", 0, 1))
    for link, file in (rig.a, Upload("job", sha256)), (rig.client, Result("job", 0, 1)):
        assert await rig.read(link, file) == random.Random(0).randbytes(2 * MIB)


async def test_the_stream_is_made_only_for_the_first_file(rig):
    with refused("expired"):
        await rig.read(rig.client, Result("job", 0, 1))
    await rig.transfers.retention.forget(["job"])
    assert await rig.stream.info() is None


async def test_a_store_of_format_1_is_read(rig):
    await provide(rig.stream, 1)
    for line in Path(__file__).with_name("files_1.txt").read_text().splitlines():
        subject, data = line.split()
        await rig.stream.publish(SUBJECTS.store(f"files.{subject}"), bytes.fromhex(data))
    rig.add_job("job")
    for index in 0, 1:
        await rig.client.receive(Result("job", index, 1), rig.folder / str(index))
    assert read_files(rig.folder) == {"0/a": "in the record", "1/a": "in a chunk"}
    assert [file.result for file in await rig.transfers.retention.files()] == [
        Result("job", n, 1) for n in (0, 1)
    ]


async def test_each_may_read_and_write_only_what_is_theirs(rig):
    mine, other = [await rig.client.send(rig.archive(9, seed)) for seed in (1, 2)]
    rig.add_job("job", mine)
    await rig.a.send(rig.archive(9), Result("job", 0, 1))
    reads = [(rig.b, Upload("job", mine)), (rig.a, Upload("job", other)), (rig.client, Upload("job", other))]
    assert len(await rig.read(rig.client, Upload("job", mine))) == 9
    for link, file in [*reads, (rig.a, Result("job", 0, 1))]:
        with refused("forbidden"):
            await rig.read(link, file)
    writes = [(rig.b, Result("job", 0, 1)), (rig.a, Result("job", 0, 2)), (rig.client, Result("job", 0, 1))]
    for link, result in [*writes, (rig.a, None)]:
        with refused("forbidden"):
            await link.send(rig.archive(5), result)
    await rig.a.send(rig.archive(5), Result("job", 0, 1))
    assert len(await rig.read(rig.client, Result("job", 0, 1))) == 9, "a result is written once"
    rig.state.live["a"].clear()
    with refused("forbidden"):
        await rig.read(rig.a, Upload("job", mine))


async def test_a_result_is_for_its_owner_and_admins_until_it_is_shared(rig):
    await rig.add_result("job", 9)
    await rig.add_result("second", 9)
    job, result = rig.state.jobs["job"], Result("job", 0, 1)
    with refused("forbidden"):
        await rig.read(rig.other, result)
    rig.transfers.access.note_status_request("other", True, job)
    assert len(await rig.read(rig.other, result)) == 9
    with refused("forbidden"):
        await rig.read(rig.other, Result("second", 0, 1))
    rig.transfers.access.note_status_request("other", False, job)
    with refused("forbidden"):
        await rig.read(rig.other, result)
    job.shared = True
    assert len(await rig.read(rig.other, result)) == 9


async def test_anothers_hash_neither_reads_nor_finds_nor_keeps_nor_removes_an_upload(rig):
    first_steps = []
    sha256 = await rig.client.send(rig.archive(2 * MIB), progress=first_steps.append)
    mine, theirs = rig.add_job("mine", sha256), rig.add_job("theirs", sha256, owner="other")
    refusals = []
    for name, wanted in ("theirs", sha256), (rig.add_job("none", "0" * 64, owner="other").id, "0" * 64):
        with refused("expired") as caught:
            await rig.read(rig.a, Upload(name, wanted))
        refusals.append(caught.value.message)
    assert refusals[0] == refusals[1]
    retention = rig.transfers.retention
    mine.ended_at = time.time()
    assert [retention.rules().standing(file).may_go for file in await retention.files()] == [True]

    steps = []
    await rig.other.send(rig.archive(2 * MIB), progress=steps.append)
    assert steps[0] == first_steps[0] == 0
    assert [retention.rules().standing(file).owner for file in await retention.files()] == ["me", "other"]
    del rig.state.jobs["theirs"], rig.state.jobs["mine"]
    theirs.submitted_at = time.time()
    await retention.drop_uploads([theirs])
    assert [await rig.has(f"upload-{owner}.{sha256}") for owner in ("me", "other")] == [True, False]


async def test_an_upload_of_format_1_stays_for_those_who_had_a_job_with_it(rig):
    await rig.stop()
    await provide(rig.stream, 1)
    archive = rig.archive(9)
    key, data = f"upload.{(sha256 := archive.sha256)}", archive.top.read(0, archive.size)
    record = {"version": 1, "key": key, "size": len(data), "sha256": sha256, "at": 1.0, "data": data}
    await rig.stream.publish(SUBJECTS.store(f"files.{key}.whole"), encode(record))
    jobs = [rig.add_job(owner, sha256, owner=owner) for owner in ("me", "ada")]
    await rig.serve()

    async def migrated():
        return (await rig.stream.state()).first_seq == 2

    await until(migrated)
    rig.add_job("later", sha256, owner="other")
    await rig.serve()
    for job in jobs:
        assert len(await rig.read(rig.a, Upload(job.id, sha256))) == 9
    with refused("expired"):
        await rig.read(rig.a, Upload("later", sha256))
    for job, stays in zip(jobs, (True, False), strict=True):
        await rig.transfers.retention.drop_uploads([rig.state.jobs.pop(job.id)])
        assert await rig.has(key) == stays


async def test_senders_whose_requests_fill_the_requester_leave_room_for_another(rig, monkeypatch):
    await rig.add_result("job", 9)
    gate, busy = asyncio.Event(), []

    async def hear(message):
        busy.append(message.subject)

    monkeypatch.setattr(rig.transfers.retention, "check_size", lambda _: gate.wait())
    await rig.looking.subscribe(f"{SUBJECTS.client_inbox('*')}.test", hear)
    for name in [f"busy-{n}" for n in range(4) for _ in range(100)]:
        reply = f"{SUBJECTS.client_inbox(name)}.test"
        await rig.looking.publish(SUBJECTS.client_files(name), encode(CheckSize(1)), reply)
    await until(lambda: len(busy) >= 400 - 4 * 32)
    assert len(await rig.read(rig.client, Result("job", 0, 1))) == 9
    gate.set()


async def test_only_the_senders_own_inbox_gets_an_answer(rig):
    heard = []

    async def hear(message):
        heard.append(message.subject)

    await rig.client.send(rig.archive(1))
    await rig.looking.subscribe(f"{SUBJECTS.client_inbox('*')}.test", hear)
    own, foreign = (f"{SUBJECTS.client_inbox(name)}.test" for name in ("me", "other"))
    for data, reply in (encode(CheckSize(1)), foreign), (b"\xc1", own), (encode(CheckSize(1)), own):
        await rig.looking.publish(SUBJECTS.client_files("me"), data, reply)
    await until(lambda: heard)
    assert heard == [own]


async def test_an_interrupted_file_is_invisible_and_resumes_under_the_next_requester(rig):
    rig.add_job("job")
    archive, result, steps = rig.archive(4 * MIB), Result("job", 0, 1), []
    with pytest.raises(Cut):
        await rig.a.send(archive, result, cut_after(MIB))
    with refused("expired"):
        await rig.read(rig.client, result)
    await rig.serve()
    await rig.a.send(archive, result, steps.append)
    assert steps[2] >= MIB
    assert await rig.read(rig.client, result) == random.Random(0).randbytes(4 * MIB)


@pytest.mark.parametrize("victim", ["requester", "nats"])
async def test_transfers_go_on_after_a_restart_in_their_middle(rig, monkeypatch, victim):
    rig.add_job("job")
    restarts = []

    def restart_once(done):
        if done >= MIB and not restarts:
            if victim == "nats":
                rig.server.kill()
                rig.server.start()
            restarts.append(asyncio.create_task(rig.serve() if victim == "requester" else asyncio.sleep(0)))

    await rig.a.send(rig.archive(5 * MIB), Result("job", 0, 1), restart_once)
    await restarts.pop()
    real = Stream.glance

    async def glance(stream, subject, after):
        restart_once(MIB * subject.endswith(".4"))
        return await real(stream, subject, after)

    monkeypatch.setattr(Stream, "glance", glance)
    data = await rig.read(rig.client, Result("job", 0, 1))
    await restarts.pop()
    assert data == random.Random(0).randbytes(5 * MIB)


@pytest.mark.parametrize("lands", [True, False])
async def test_a_chunk_whose_acknowledgement_is_lost_counts_once(rig, monkeypatch, lands):
    lost = []

    def lose_once(done):
        if done > CHUNK_BYTES and not lost:
            lost.append(lose_next_ack(monkeypatch, lands))

    sha256 = await rig.client.send(rig.archive(2 * MIB), progress=lose_once)
    rig.add_job("job", sha256)
    assert lost[0] and await rig.read(rig.a, Upload("job", sha256)) == random.Random(0).randbytes(2 * MIB)


async def test_a_file_that_changes_while_it_is_sent_is_not_kept(rig):
    archive = rig.archive(2 * MIB)
    # In place, or the sender might find it shorter, which is another failure.
    with (rig.folder / f"{2 * MIB}-0").open("r+b") as file, refused("wrong_hash"):
        await rig.client.send(archive, progress=lambda _: os.pwrite(file.fileno(), bytes(2 * MIB), 0))
    assert (await rig.stream.state()).bytes < 1000


async def test_a_full_store_drops_the_oldest_that_no_unfinished_job_needs(rig, monkeypatch):
    monkeypatch.setattr(file_rules, "GRACE_S", 0)
    await rig.serve(keep_files_bytes=4 * MIB)
    with refused("too_large"):
        await rig.client.send(rig.archive(4 * MIB))
    hashes = [await rig.client.send(rig.archive(MIB, seed)) for seed in range(3)]
    rig.add_job("waiting", hashes[0])
    hashes.append(await rig.client.send(rig.archive(MIB, 3)))
    assert [await rig.has(f"upload-me.{sha256}") for sha256 in hashes] == [True, False, True, True]
    running = rig.add_job("running", hashes[2])
    await rig.a.send(rig.archive(MIB, 4), Result("running", 0, 1))
    with refused("store_full"):
        await rig.client.send(rig.archive(2 * MIB))
    assert await rig.has("job-running.0-1")
    running.ended_at = time.time()
    with refused("store_full"):
        await rig.client.send(rig.archive(2 * MIB))
    rig.state.record(ResultsFetched("running", [(0, 1)]))
    rig.transfers.retention.reconsider()
    await rig.client.send(rig.archive(2 * MIB))
    assert await rig.read(rig.a, Upload("waiting", hashes[0])) == random.Random(0).randbytes(MIB)


async def test_room_is_taken_from_the_fetched_results_of_whoever_holds_most(rig):
    await rig.serve(keep_files_bytes=5 * MIB)
    oldest = await rig.add_result("small", MIB, "ada", fetched=True)
    unfetched = await rig.add_result("unfetched", 2 * MIB, "bob")
    fetched = await rig.add_result("fetched", MIB, "bob", fetched=True)
    rig.state.jobs["fetched"].shared = True
    with refused("store_full") as caught:
        await rig.client.send(rig.archive(3 * MIB))
    assert "bob has 2MiB of unfetched results" in caught.value.message.replace(".01", "")
    assert await rig.has("job-fetched.0-1"), "nothing goes unless that makes enough room"
    await rig.client.send(rig.archive(MIB))
    assert [bool(a.result_removed) for a in (oldest, unfetched, fetched)] == [False, False, True]
    with refused("expired") as caught:
        await rig.read(rig.client, Result("fetched", 0, 1))
    assert "it had been fetched, and the store needed the room" in caught.value.message


async def test_only_keep_unfetched_for_removes_an_unfetched_result(rig):
    await rig.serve(keep_unfetched_s=0.01)
    attempt = await rig.add_result("done", 9)

    async def gone():
        return not await rig.has("job-done.0-1")

    await until(gone)
    assert "keep_unfetched_for" in attempt.result_removed


async def test_an_upload_waits_for_its_job(rig):
    await rig.serve(keep_files_bytes=2 * MIB)
    await rig.client.send(rig.archive(MIB))
    with refused("store_full"):
        await rig.client.send(rig.archive(MIB, 1))


async def test_files_expire_once_their_jobs_have_ended(rig):
    await rig.serve(keep_files_s=0.01)
    needed, spent = [await rig.client.send(rig.archive(MIB, seed)) for seed in range(2)]
    rig.add_job("waiting", needed)
    done = rig.add_job("done", spent)
    for job in "waiting", "done":
        await rig.a.send(rig.archive(9), Result(job, 0, 1))
    done.ended_at = time.time()
    await rig.add_result("unfetched", 9)
    rig.state.record(ResultsFetched("done", [(0, 1)]))

    async def gone():
        # A file's chunks go a moment after its record.
        is_freed = (await rig.stream.state()).bytes < 1.1 * MIB
        return is_freed and not await rig.has("job-done.0-1") and not await rig.has(f"upload-me.{spent}")

    await until(gone)
    assert await rig.has(f"upload-me.{needed}") and await rig.has("job-waiting.0-1")
    assert await rig.has("job-unfetched.0-1")
    await rig.transfers.retention.forget(["waiting"])
    assert not await rig.has("job-waiting.0-1")


async def test_more_transfers_than_the_requester_takes_at_once_all_finish(rig, monkeypatch):
    monkeypatch.setattr("bidwire_requester.server.transfers._SHARED_REQUESTS", 3)
    hashes = await asyncio.gather(*(rig.client.send(rig.archive(MIB, seed // 2)) for seed in range(8)))
    assert len(set(hashes)) == 4 and all([await rig.has(f"upload-me.{sha256}") for sha256 in hashes])


async def test_a_transfer_goes_on_when_one_server_of_three_dies(nats_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer_link, "_SILENCE_S", 0.5)
    async with contextlib.aclosing(Rig(nats_cluster, tmp_path)) as rig:
        await rig.looking.open()
        await rig.serve(replicas=3)
        rig.add_job("job")
        with pytest.raises(Cut):
            await rig.a.send(rig.archive(3 * MIB), Result("job", 0, 1), cut_after(MIB))
        nats_cluster.servers[(await rig.stream.info()).cluster.leader].kill()
        await rig.a.send(rig.archive(3 * MIB), Result("job", 0, 1))
        assert await rig.read(rig.client, Result("job", 0, 1)) == random.Random(0).randbytes(3 * MIB)
        await rig.transfers.retention.forget([rig.state.jobs.pop("job").id])
        await rig.transfers.retention.drop_unfinished()
        assert (await rig.stream.state()).bytes == 0
