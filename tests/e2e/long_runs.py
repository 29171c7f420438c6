"""Two nodes, and the questions that the tests of checkpoints ask of a job."""

import shutil

from tests.cluster import PATIENCE_S, until

# Says what it finds, and writes its attempt's number.
STEP = "echo found $(cat ckpt/step 2>/dev/null); echo $BIDWIRE_ATTEMPT > ckpt/step"
FIRST_WAITS = "echo ready; [ $BIDWIRE_ATTEMPT != 1 ] || sleep 600"


def task(job, index=0):
    return job.status().tasks[index]


def saved(job, attempt=1, after=None, index=0):
    """Wait for a save by this attempt, or a later one than `after`."""

    def found():
        save = task(job, index).checkpoint
        return save and save.attempt == attempt and (not after or save.save > after.save) and save

    return until(found, f"a save by attempt {attempt}")


def finds(job, index=0):
    """What each attempt found, once the job has ended."""
    attempts = job.wait(PATIENCE_S).tasks[index].attempts
    logs = (printed(job, index, each.number) for each in attempts)
    return [" ".join(line[6:] for line in log.splitlines() if line.startswith("found")) for log in logs]


def printed(job, index, number):
    return b"".join(chunk.data for chunk in job.logs(task=index, attempt=number)).decode()


def evict(site, job):
    """To another node, whose cache does not have the save."""
    old = task(job).attempts[-1]
    site.client.drain(old.node, evict=True)
    until(lambda: task(job).attempts[-1].number > old.number, "the next attempt")
    site.client.resume(old.node)


def forget_caches(site):
    for cache in site.cluster.folder.glob("state-*/cache-1/*"):
        shutil.rmtree(cache, ignore_errors=True)
