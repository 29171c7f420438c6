"""What the keeper does for attempts that the agent prepares and publishes."""

import hashlib
import shutil
from pathlib import Path

import pytest

from bidwire_node.keeper.protocol import Container, Staged

pytestmark = pytest.mark.anyio


async def test_the_hash_of_stdout_covers_what_the_log_leaves_out(agent):
    ended = await agent.run("head -c 300000 /dev/zero; echo noise >&2", hash_stdout=True, max_log_bytes=100)
    assert ended.stdout_sha256 == hashlib.sha256(bytes(300_000)).hexdigest()
    assert (await agent.run("echo")).stdout_sha256 is None


async def test_a_timeout_ends_work_elsewhere_through_its_own_command(agent, tmp_path):
    client = f"trap '' TERM; until [ -e {tmp_path}/killed ]; do sleep 0.01; done; echo noticed"
    killer = ("/bin/sh", "-c", f"touch {tmp_path}/killed")
    ended = await agent.run(client, timeout_s=0.5, kill_grace_s=0.01, kill_with=killer)
    assert (ended.exit_code, agent.output(ended.seq)) == (124, "noticed\n")


async def test_a_new_keeper_still_has_all_that_publishing_needs(new_agent, tmp_path):
    (tmp_path / "state/keeper").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("ledger-v1-staged"), tmp_path / "state/keeper/ledger")
    [kept] = (await new_agent().link.open()).attempts
    container = Container("/usr/bin/podman", "bidwire-train", 1024)
    assert kept.identity.staged == Staged(
        "container", "/state/staged/1/task", ("/out",), "s3://bucket", True, "nobody", container
    )
    assert (kept.exited.exit_code, kept.exited.stdout_sha256) == (0, "e3b0")
    # The fixture's container is no test's to remove.
    (tmp_path / "state/keeper/ledger").unlink()
