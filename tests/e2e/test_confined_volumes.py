"""A colleague's volumes on the quick start's cluster."""

import contextlib
import os

import pytest

from tests.cluster import until
from tests.e2e.lab import Lab

OWNERS = {"user": ("user",), "root": ("root",), "run-as": ("root", "--run-as", "daemon")}
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("owner", OWNERS)
def test_a_task_sees_its_own_volume_and_not_a_colleagues_even_in_a_shared_folder(owner):
    # Relative to the folder in which `up` is typed.
    with contextlib.closing(Lab(*OWNERS[owner], "--volume=shared=../shared/volume:8MiB")) as lab:
        (disk := lab.shared / "volume").mkdir(parents=True)
        (disk / "mine").touch()
        lab.start()
        run = "--volume=v=1MiB", "--shell", "--"
        held = lab.as_client("ada", "submit", *run, "touch $BIDWIRE_VOLUME_V/ada; sleep 600").stdout.strip()
        until(lambda: list(disk.glob("*/v/ada")), "ada's file")
        seen = lab.as_client("bo", "run", *run, f"touch $BIDWIRE_VOLUME_V/bo; find {disk} -type f -printf %f")
        assert seen.stdout == "bo"
        lab.as_client("owner", "run", *run, "touch $BIDWIRE_VOLUME_V/own")
        lab.as_client("ada", "cancel", held)
        until(lambda: os.listdir(disk) == ["mine"], "the volume to be emptied")
