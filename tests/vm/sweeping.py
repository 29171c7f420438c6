"""The guest's half of the power cuts: `python sweeping.py sweep|finish SEEN`, where SEEN is JSON.

Both first check that the cluster still has all that was seen before, and then print an event a line.
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil

import bidwire

TASKS = 4
# Over one chunk of a transfer, and different for each attempt.
LINES = 40_000
COMMAND = f"mkdir out; yes $BIDWIRE_JOB_ID $BIDWIRE_TASK_INDEX $BIDWIRE_ATTEMPT | head -n {LINES} >out/data"
# The input gives each task a folder of its own.
FIELDS = {"count": TASKS, "cpu": 0.25, "inputs": [{"data": "x", "target": "x"}], "outputs": ["out"]}


def say(*event):
    print(json.dumps(event), flush=True)


def check(client, job, index, number):
    with tempfile.TemporaryDirectory() as scratch:
        (folder,) = client.get(job, scratch, tasks=index, attempt=number)
        found = Path(folder, "out/data").read_text()
    whole = found == f"{job} {index} {number}\n" * LINES
    assert whole, f"the result of {job}/{index}/{number} is wrong, and has {len(found)} bytes"


def stored(status):
    """The results that must be whole. That of an attempt which a cut interrupted holds what was left."""
    for task in status.tasks:
        for attempt in task.attempts:
            ran_since_boot = attempt.started_at and attempt.started_at.timestamp() > psutil.boot_time()
            if attempt.result and (ran_since_boot or attempt.number == task.accepted):
                yield status.id, task.index, attempt.number


def sweep(client):
    jobs = []
    for publish in "cluster", "file:///results":
        jobs.append(client.submit(COMMAND, publish=publish, **FIELDS))
        say("acknowledged", jobs[-1].id)
    told = set()
    while len(told) < 2 * TASKS:
        for job in jobs:
            status = job.status()
            assert status.state != "failed", status
            for result in sorted(set(stored(status)) - told):
                told.add(result)
                say("stored", *result)
        time.sleep(0.2)


def finish(client, jobs):
    for job in jobs:
        status = client.wait(job)
        assert status.state == "succeeded", status
        for task in status.tasks:
            check(client, job, task.index, task.accepted)
        say("finished", job, [len(task.attempts) for task in status.tasks])


def main(action, seen):
    with bidwire.Client(patience_s=120) as client:
        while True:
            with contextlib.suppress(bidwire.ClusterError):
                client.nodes()
                break
            time.sleep(2)
        for job in seen["jobs"]:
            assert len(client.status(job).tasks) == TASKS
        for result in seen["results"]:
            check(client, *result)
        say("intact")
        sweep(client) if action == "sweep" else finish(client, seen["jobs"])


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
