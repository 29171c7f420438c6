"""What three owners submit during the chaos run, and fetch while it goes on."""

import os
import random
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

import bidwire
from benchmarks import chaos_trainer
from benchmarks.chaos_audit import DATA, Evidence, SeenSave
from benchmarks.chaos_site import SLOTS
from bidwire.client.result_folder import read_record

_RUN = "$BIDWIRE_JOB_ID $BIDWIRE_TASK_INDEX $BIDWIRE_ATTEMPT $BIDWIRE_NODE"
# Two trainers nearly fill a node, so that others' tasks preempt them.
_TRAINER_CPUS = SLOTS // 2 - 1
_RETRIES = 10

Fields = dict[str, Any]


def plans(folder: Path, ledger: Path, size: float) -> dict[str, list[Fields]]:
    """Each owner's jobs, in order."""
    (code := folder / "code").mkdir()
    shutil.copy(chaos_trainer.__file__, code)
    (code / "data").write_bytes(DATA)

    def script(work: str) -> str:
        start = f'echo "{_RUN} 0 start 0" >> "{ledger}"'
        return f'{start}; echo first; {work}; echo "last of $BIDWIRE_TASK_INDEX"'

    def repeated(times: int, *jobs: Fields) -> list[Fields]:
        return [*jobs] * max(round(times * size), 1)

    staged = {"upload": [code.name], "retries": _RETRIES}
    copy = f'(echo "{_RUN}" && cat code/data) > out || {{ echo "{_RUN} 0 full 0" >> "{ledger}"; exit 1; }}'
    train = staged | {
        "command": [os.path.realpath(sys.executable), "-ISu", "code/chaos_trainer.py", str(ledger)],
        "cpu": _TRAINER_CPUS,
        "checkpoint": chaos_trainer.CHECKPOINT,
        "checkpoint_every": "1s",
        "outputs": [chaos_trainer.MODEL],
    }
    files = staged | {"command": script(copy), "outputs": ["out"], "count": 10}
    return {
        "owner": repeated(50, {"command": script("sleep 0.1"), "count": 100}),
        "ada": repeated(6, train | {"nodes": 2}, train | {"count": 3}),
        "bob": repeated(4, files, train | {"nodes": 3}, *[files] * 4),
    }


def submit_steadily(client: bidwire.Client, jobs: list[Fields], seconds: float, evidence: Evidence) -> None:
    start = time.monotonic()
    for number, fields in enumerate(jobs):
        time.sleep(max(start + number * seconds / len(jobs) - time.monotonic(), 0))
        for tries_left in reversed(range(30)):
            try:
                evidence.acknowledged.add(client.submit(**fields).id)
                break
            except bidwire.ClusterError as error:
                if not tries_left:
                    raise
                print(f"a job of {client.identity} was not acknowledged: {error}")
                evidence.unacknowledged += 1
                time.sleep(1)


def fetch_saves(client: bidwire.Client, folder: Path, evidence: Evidence, done: threading.Event) -> None:
    """A save that `get` has given was acknowledged, so no later attempt may start from an older one."""
    rng = random.Random(0)
    while not done.wait(0.5):
        try:
            trainers = [job for job in client.jobs(states=["running"]) if job.owner != "owner"]
            job = client.status(rng.choice(trainers).id) if trainers else None
            for path in client.get(job.id, folder) if job and job.spec.checkpoint else ():
                if save := read_record(path).checkpoint:
                    step = chaos_trainer.step_in(path / chaos_trainer.CHECKPOINT, job.spec.nodes)
                    evidence.saves[job.id, int(path.name)].add(SeenSave(save.attempt, step))
        except bidwire.ClusterError as error:
            print(f"a save could not be fetched ({error.code}): {error}")
        shutil.rmtree(folder, ignore_errors=True)
