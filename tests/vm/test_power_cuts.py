"""Power cuts under our systemd units. What the cluster has promised is recorded here, outside the machine."""

import json
import os
import random
import shlex
import time

import pytest

from tests.vm.units import start_cluster

CUTS = int(os.environ.get("CUTS", "20"))
SEED = int(os.environ.get("SEED", "1"))


@pytest.fixture(scope="module")
def vm(vm):
    start_cluster(vm)
    return vm


def events(vm, action, seen):
    arguments = f"{action} {shlex.quote(json.dumps(seen))}"
    for line in vm.lines(f"timeout 600 /opt/bidwire/bin/python -P /src/tests/vm/sweeping.py {arguments}"):
        print(line)
        if line.startswith("["):
            yield json.loads(line)


def test_every_acknowledged_job_and_stored_result_outlasts_cuts_in_a_sweep(vm):
    chance, seen = random.Random(SEED), {"jobs": [], "results": []}
    for cut in range(1, CUTS + 1):
        # Half of the cuts come the moment that something is promised, and the others a little later.
        left, delay_s = chance.randint(1, 4), chance.choice([0, chance.uniform(0, 2)])
        for kind, *what in events(vm, "sweep", seen):
            if kind == "acknowledged":
                seen["jobs"] += what
            elif kind == "stored":
                seen["results"].append(what)
            if kind != "intact" and (left := left - 1) == 0:
                break
        time.sleep(delay_s)
        vm.cut_power()
        print(f"cut {cut}, with {len(seen['jobs'])} jobs and {len(seen['results'])} results promised")
        vm.boot()
    finished = [what[0] for kind, *what in events(vm, "finish", seen) if kind == "finished"]
    assert finished == seen["jobs"]
