import json
import os
import shlex

import anyio
import psutil
import pytest

from bidwire_node.bidding import bid_hook, local_checks
from bidwire_node.bidding.local_checks import LocalChecks
from bidwire_node.check_result import CheckResult
from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.settings import NodeSettings
from bidwire_node.staging.transfers import Files
from bidwire_shared.model.job import JobSpec, Origin
from bidwire_shared.model.resources import Resources
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.transport.address import Address

pytestmark = pytest.mark.anyio
SPEC = JobSpec(("true",))


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


@pytest.fixture
def checks(tmp_path, monkeypatch):
    # Long enough for a loaded machine. The tests of the deadline set their own.
    monkeypatch.setattr(bid_hook, "TIMEOUT_S", 30)

    def make(hook=None):
        hook = hook and f"cd {shlex.quote(str(tmp_path))}; {hook}"
        settings = NodeSettings(name="n", state_dir=tmp_path, bid_hook=hook, engines=("process",))
        return LocalChecks(
            settings, EngineSet(settings, "id"), Files(settings, Address("nats://127.0.0.1:1"))
        )

    return make


async def until(condition):
    with anyio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.01)


def is_dead(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_an_engine_is_declined_for_good_and_a_workdir_until_it_exists(checks, tmp_path):
    node, spec = checks(), JobSpec(workdir=str(tmp_path / "data"))
    assert node.check_job("j", JobSpec(engine="wasm")).for_good
    missing = await node.consult("j", spec)
    assert "workdir" in missing.decline
    assert (missing.for_good, missing.cause) == (False, "workdir")
    (tmp_path / "data").mkdir()
    assert await node.consult("j", spec) == CheckResult()


@pytest.mark.parametrize(
    ("free_mib", "free_files", "flags", "need_mib", "words"),
    [
        (2000, 99, 0, 900, None),
        (2000, 99, 0, 990, "needs 990MiB of disk, and the node has only 976MiB left"),
        (10, 99, 0, 0, "disk is full: only 10MiB"),
        (2000, 0, 0, 0, "no inodes"),
        (1000, 99, os.ST_RDONLY, 0, "read-only"),
    ],
)
def test_the_disk_that_is_really_left_decides(
    checks, monkeypatch, free_mib, free_files, flags, need_mib, words
):
    disk = os.statvfs_result(
        (2**20, 2**20, 10**5, free_mib, free_mib, 999, free_files, free_files, flags, 255)
    )
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    found = checks().check_job("j", JobSpec(resources=Resources(disk_bytes=need_mib * 2**20)))
    assert words in found.decline if words else found == CheckResult()


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        ("true", CheckResult()),
        ("""echo '{"surcharge": 25}'; echo note >&2""", CheckResult(surcharge=25)),
        (
            """echo '{"decline": "mine by day", "surcharge": 1}'""",
            CheckResult("mine by day", cause="bid_hook"),
        ),
        ("""echo '{"decline": ""}'""", CheckResult("the node's bid hook declined", cause="bid_hook")),
    ],
)
async def test_the_hooks_answer_is_kept_for_the_job(checks, hook, expected):
    node = checks(hook)
    assert node.check_job("j", SPEC) is None
    assert await node.consult("j", SPEC) == expected
    assert node.check_job("j", SPEC) == expected
    assert node.check_job("other", SPEC) is None


async def test_the_hook_reads_every_field_but_no_env_value(checks, tmp_path):
    await checks("cat > job").consult("j", JobSpec(("echo", "$(id)"), env={"TOKEN": "secret"}))
    job = json.loads((tmp_path / "job").read_text())
    assert (job["id"], job["command"], job["env"], job["priority"]) == ("j", ["echo", "$(id)"], ["TOKEN"], 0)
    assert job["resources"]["gpu_milli"] == 0


async def test_a_hook_need_not_read_a_large_job(checks):
    assert await checks("true").consult("j", JobSpec(("x" * 250_000,))) == CheckResult()


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("exit 3", "exit code 3"),
        ("kill -9 $$", "exit code 137"),
        ("echo yes", "must print"),
        (r"printf '\377'", "must print"),
        ("""echo '{"declined": "typo"}'""", "unknown field"),
        ("""echo '{"surcharge": -1}'""", "must print"),
        ("""echo '{"surcharge": 1e300}'""", "must print"),
        ("yes", "printed more than 64KiB"),
        ("yes >&2", "printed more than 64KiB"),
    ],
)
async def test_a_hook_that_misbehaves_declines(checks, hook, words):
    assert words in (await checks(hook).consult("j", SPEC)).decline


async def test_a_reason_is_short_and_plain_text(checks, tmp_path):
    (tmp_path / "answer").write_text(json.dumps({"decline": "\x1b[2J\n" * 2000}))
    reason = (await checks("cat answer").consult("j", SPEC)).decline
    assert len(reason) <= 1000
    assert reason.isprintable()


async def test_a_slow_hook_declines_and_dies_with_its_children(checks, tmp_path, monkeypatch):
    monkeypatch.setattr(bid_hook, "TIMEOUT_S", 0.7)
    found = await checks("sleep 100 & echo $! > pid; wait").consult("j", JobSpec(("x" * 250_000,)))
    assert "did not answer within 700ms" in found.decline
    await until(lambda: is_dead(tmp_path / "pid"))


async def test_a_cancelled_consultation_kills_its_hook(checks, tmp_path):
    async with anyio.create_task_group() as group:
        group.start_soon(checks("sleep 100 & echo $! > new; mv new pid; wait").consult, "j", SPEC)
        await until((tmp_path / "pid").exists)
        group.cancel_scope.cancel()
    await until(lambda: is_dead(tmp_path / "pid"))


async def test_hooks_run_a_few_at_once_and_once_a_job(checks, tmp_path):
    node, log = (
        checks("echo + >> log; until [ -e go ]; do sleep 0.01; done; echo - >> log"),
        tmp_path / "log",
    )
    async with anyio.create_task_group() as group:
        for job in "aabbccddeeffgg":
            group.start_soon(node.consult, job, SPEC)
        await until(lambda: log.exists() and log.read_text().count("+") >= local_checks.MAX_HOOKS)
        (tmp_path / "go").touch()
    marks = log.read_text().split()
    assert marks.count("+") == 7
    assert (
        max(marks[:n].count("+") - marks[:n].count("-") for n in range(len(marks))) == local_checks.MAX_HOOKS
    )


async def test_an_answer_expires(checks, monkeypatch):
    monkeypatch.setattr(local_checks, "ANSWER_KEPT_S", 0.05)
    node = checks("true")
    assert await node.consult("j", SPEC) == CheckResult()
    await until(lambda: node.check_job("j", SPEC) is None)


@pytest.mark.parametrize(
    ("machine", "is_taken"), [(machine_id(), True), ("another", False)], ids=["own", "other"]
)
async def test_a_folder_that_only_has_the_name_of_the_callers_is_declined(
    checks, tmp_path, machine, is_taken
):
    spec = JobSpec(workdir=str(tmp_path), origin=Origin(machine, str(tmp_path)))
    checked = await checks().consult("j", spec)
    assert checked.decline is None if is_taken else "--shared-path" in checked.decline
