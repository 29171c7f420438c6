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

# The first result is over one chunk of a transfer.
LINES = (30_000, 500)
PUBLISHERS = ("cluster", "file:///results")
COMMAND = "mkdir out; yes $BIDWIRE_JOB_ID $BIDWIRE_TASK_INDEX $BIDWIRE_ATTEMPT | head -n {{lines}} >out/data"
FIELDS = {
    "matrix": {"lines": list(LINES)},
    "cpu": 0.5,
    # This gives each task a folder of its own.
    "inputs": [{"data": "x", "target": "x"}],
    "outputs": ["out"],
}


def say(*event):
    print(json.dumps(event), flush=True)


def check(client, job, index, number):
    with tempfile.TemporaryDirectory() as scratch:
        (folder,) = client.get(job, scratch, tasks=index, attempt=number)
        found = Path(folder, "out/data").read_text()
    whole = found == f"{job} {index} {number}\n" * LINES[index]
    assert whole, f"the result of {job}/{index}/{number} is wrong, and has {len(found)} bytes"


def stored(status):
    """The results that must be whole. That of an attempt which a cut interrupted holds what was left."""
    for task in status.tasks:
        for attempt in task.attempts:
            ran_since_boot = attempt.started_at and attempt.started_at.timestamp() > psutil.boot_time()
            if attempt.result and (ran_since_boot or attempt.number == task.accepted):
                yield status.id, task.index, attempt.number


def sweep(client, seen):
    """Add a sweep, and tell of the new results of all until they have ended."""
    added = client.submit(COMMAND, publish=PUBLISHERS[len(seen["jobs"]) % 2], **FIELDS).id
    say("acknowledged", added)
    told, jobs = set(map(tuple, seen["results"])), [*seen["jobs"], added]
    while jobs:
        # They run in order, and asking about each would slow the machine.
        status = client.status(jobs[0])
        for result in sorted(set(stored(status)) - told):
            told.add(result)
            say("stored", *result)
        if status.ended_at:
            jobs.pop(0)
        else:
            time.sleep(0.1)


def finish(client, jobs):
    for job in jobs:
        if client.wait(job).state == "failed":
            # The cuts are so close together that one task can be lost more often than is allowed.
            client.retry(job)
        status = client.wait(job)
        assert status.state == "succeeded", status
        for task in status.tasks:
            assert [each.state for each in task.attempts[:-1]] == ["lost"] * (len(task.attempts) - 1), task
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
            assert len(client.status(job).tasks) == len(LINES)
        for result in seen["results"]:
            check(client, *result)
        say("intact")
        sweep(client, seen) if action == "sweep" else finish(client, seen["jobs"])


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
