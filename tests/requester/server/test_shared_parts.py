"""Folders that share parts: what is sent, what stays, and what a crash or a replaced leader leaves."""

# ruff: noqa: F811

import asyncio
import hashlib
import os
import random
import time

import pytest

from bidwire_requester.retention import files as file_rules
from bidwire_requester.state.records import ResultsFetched
from bidwire_requester.store import jetstream
from bidwire_requester.store.files import file_intake
from bidwire_requester.store.files.file_store import FileStore
from bidwire_shared.files.index import Index, Part
from bidwire_shared.files.packing import pack_folder
from bidwire_shared.files.safe_paths import list_tree
from bidwire_shared.protocol.transfer import GetPart, PutIndex, PutPart, Result, Upload
from tests.file_servers import read_files, write_files
from tests.nats_cluster import until
from tests.requester.server.transfer_rig import MIB, Cut, cut_after, refused, rig  # noqa: F401

pytestmark = pytest.mark.anyio
A, B, C, D = (random.Random(seed).randbytes(MIB) for seed in range(4))


def packed(rig, files):
    return pack_folder(list_tree(write_files(rig.folder / os.urandom(4).hex(), files), {"": ""}))


async def store(rig, job, fetched=False, owner="me", **files):
    rig.add_job(job, owner=owner).ended_at = time.time()
    await rig.a.send(packed(rig, files), Result(job, 0, 1))
    rig.state.record(ResultsFetched(job, [(0, 1)] if fetched else []))


async def fetch(rig, job):
    await rig.client.receive(Result(job, 0, 1), target := rig.folder / os.urandom(4).hex())
    return {path.name: path.read_bytes() for path in target.iterdir()}


async def remove(rig, job):
    del rig.state.jobs[job]
    await rig.transfers.retention.forget([job])


async def stored_mib(rig):
    return round((await rig.stream.state()).bytes / MIB)


async def test_a_folder_comes_back_whole_and_an_edit_stores_only_its_own_pack(rig):
    files = {f"src/{n % 7}/{n}.py": random.Random(n).randbytes(2000) for n in range(2000)}
    files |= {"data": A, "twin": A, "run": B, "empty": None, "src/link": ("link", "../data")}
    folder = write_files(rig.folder / "project", files)
    (folder / "run").chmod(0o755)
    await rig.client.send(pack_folder(list_tree(folder, {"": ""})))
    before = await rig.stream.state()
    assert before.last_seq < 50 and await stored_mib(rig) == 6
    write_files(folder, {"src/3/1004.py": "edited", "src/0/new.py": "new"})
    (folder / "run").rename(folder / "renamed")
    sha256 = await rig.client.send(pack_folder(list_tree(folder, {"": ""})))
    assert (await rig.stream.state()).last_seq <= before.last_seq + 6
    rig.add_job("job", sha256)
    await rig.a.receive(Upload("job", sha256), rig.folder / "back")
    assert read_files(rig.folder / "back") == read_files(folder)
    assert [os.access(rig.folder / "back" / name, os.X_OK) for name in ("renamed", "twin")] == [True, False]


async def test_a_part_stays_until_the_last_folder_with_it_goes_and_counts_once(rig):
    await store(rig, "first", a=A, b=B)
    await store(rig, "second", also=B, c=C)
    await store(rig, "theirs", owner="other", b=B)
    assert await stored_mib(rig) == 4
    sizes = {file.result.job: file.size_bytes // MIB for file in await rig.transfers.retention.files()}
    assert sizes == {"first": 1, "second": 2, "theirs": 1}
    await rig.serve()
    assert await fetch(rig, "first") == {"a": A, "b": B}
    await remove(rig, "second")
    assert await stored_mib(rig) == 3 and await fetch(rig, "first") == {"a": A, "b": B}
    for job in "first", "theirs":
        await remove(rig, job)
    assert (await rig.stream.state()).bytes == 0


async def test_room_is_made_only_of_parts_that_nothing_else_needs(rig):
    await rig.serve(keep_files_bytes=int(3.5 * MIB))
    await store(rig, "unfetched", a=A)
    await store(rig, "fetched", fetched=True, a=A, b=B, c=C)
    with refused("store_full"):
        await store(rig, "huge", b=B, d=D, e=D[::-1])
    assert await rig.has("job-fetched.0-1"), "it has only one part to give"
    rig.transfers.retention.reconsider()
    await store(rig, "new", b=B, d=D)
    assert not await rig.has("job-fetched.0-1") and await stored_mib(rig) == 3
    assert (await fetch(rig, "unfetched"), await fetch(rig, "new")) == ({"a": A}, {"b": B, "d": D})


async def test_a_full_store_still_takes_what_it_has(rig):
    await rig.serve(keep_files_bytes=int(2.5 * MIB))
    for job in "abc":
        await store(rig, job, **{job: A, "b2": B})
    assert await fetch(rig, "c") == {"c": A, "b2": B}


async def test_a_part_that_a_transfer_counts_on_outlives_the_folder_that_had_it(rig):
    await store(rig, "old", a=A)
    rig.add_job("new")
    folder = packed(rig, {"a": A, "b": B + C})
    with pytest.raises(Cut):
        await rig.a.send(folder, Result("new", 0, 1), cut_after(2 * MIB))
    await remove(rig, "old")
    steps = []
    await rig.a.send(folder, Result("new", 0, 1), steps.append)
    assert steps[0] >= MIB and await fetch(rig, "new") == {"a": A, "b": B + C}


async def test_what_an_abandoned_transfer_or_a_crash_leaves_goes_when_room_is_needed(rig, monkeypatch):
    monkeypatch.setattr(file_rules, "GRACE_S", 0)
    await store(rig, "gone", a=A)
    await rig.stream.purge(rig.stream.subject.replace(">", "job-gone.>"))
    await rig.serve(keep_files_bytes=int(3.5 * MIB))
    with pytest.raises(Cut):
        await rig.client.send(packed(rig, {"b": B + C}), progress=cut_after(MIB))
    monkeypatch.setattr(file_intake, "IDLE_S", 0)
    await rig.transfers.why_no_room(1)
    monkeypatch.setattr(file_intake, "IDLE_S", 60)
    await store(rig, "new", d=D * 3)
    assert await stored_mib(rig) == 3


async def test_a_replaced_leader_that_resumes_a_removal_takes_nothing_from_a_new_result(rig, monkeypatch):
    await store(rig, "old", a=A)
    paused, real = [], FileStore.remove_parts

    async def pause(*args):
        paused.append(args)
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "remove_parts", pause)
        removing = asyncio.create_task(remove(rig, "old"))
        await until(lambda: paused)
        removing.cancel()
    await rig.serve()
    await store(rig, "new", a=A)
    old_store, *arguments = paused[0]
    old_store._stream = rig.stream
    await real(old_store, *arguments)
    assert await fetch(rig, "new") == {"a": A} and await stored_mib(rig) == 1


async def test_a_slow_removal_does_not_hold_up_rm_and_is_finished_later(rig, monkeypatch):
    await store(rig, "old", a=A)
    with monkeypatch.context() as patch:
        patch.setattr("bidwire_requester.store.files.file_retention._COLLECT_S", 0.05)
        patch.setattr(FileStore, "remove_parts", lambda *_: asyncio.Event().wait())
        await remove(rig, "old")
    await rig.transfers.retention.drop_unfinished()
    assert (await rig.stream.state()).bytes == 0


async def test_a_removal_that_failed_is_finished_before_the_part_is_stored_again(rig, monkeypatch):
    await store(rig, "old", a=A)

    async def fail(*_):
        raise jetstream.JetStreamError("no answer", jetstream.NO_ANSWER)

    with monkeypatch.context() as patch, pytest.raises(jetstream.JetStreamError):
        patch.setattr(FileStore, "remove_parts", fail)
        await remove(rig, "old")
    await store(rig, "new", a=A)
    await rig.transfers.retention.drop_unfinished(0)
    assert await fetch(rig, "new") == {"a": A}


async def test_a_result_whose_parts_are_gone_is_stored_anew(rig):
    await store(rig, "job", a=A)
    await rig.stream.purge(rig.stream.subject.replace(">", "part-me.>"))
    await rig.serve()
    await store(rig, "job", a=A)
    assert await fetch(rig, "job") == {"a": A}


async def test_a_shared_job_opens_only_its_own_parts(rig):
    await store(rig, "shared", a=A)
    await store(rig, "private", b=B)
    rig.state.jobs["shared"].shared = True

    async def read(content):
        sha256 = hashlib.sha256(content).hexdigest()
        await rig.other.get(GetPart(Result("shared", 0, 1), sha256=sha256, size=MIB), sha256, len)

    await read(A)
    with refused("expired"):
        await read(B)


async def test_an_index_of_many_chunks_claims_only_its_senders_parts(rig):
    await rig.client.send(folder := packed(rig, {"a": A}))
    known = [part for part, _ in folder.parts]
    data = Index(known, [Part(f"{n:064x}", 1) for n in range(20_000)]).encode()
    content, sha256 = folder.top._replace(data=data), hashlib.sha256(data).hexdigest()
    for link, first_byte in (rig.client, 0b11111100), (rig.other, 0b11111111):
        assert (await link.put(content, PutIndex(len(data), sha256)))[0] == first_byte
    assert not await rig.has(f"upload-me.{sha256}")


async def test_a_bad_index_and_a_stray_part_are_refused(rig):
    folder = packed(rig, {"a": A})
    part, content = folder.parts[0]
    with refused("start_over"):
        await rig.client.put(content, PutPart(part.size, part.sha256, index=folder.sha256))
    for data in b"bidwire index 2\n", folder.top.data[:-1]:
        with refused("damaged"):
            put = PutIndex(len(data), hashlib.sha256(data).hexdigest())
            await rig.client.put(folder.top._replace(data=data), put)
    assert (await rig.stream.state()).bytes == 0
