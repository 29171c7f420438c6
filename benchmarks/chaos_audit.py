"""Holds what the chaos run's tasks really did against what the cluster says of them, and gives back."""

import random
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import bidwire
from benchmarks.chaos_trainer import CHECKPOINT, MODEL, STEPS, step_in
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.views import AttemptView, JobStatus, TaskView

# What the tasks with files get as an upload, and copy to their output.
DATA = random.Random(0).randbytes(100_000)


class Entry(NamedTuple):
    """A line of the ledger. A task notes its `start` and its `stop` on a signal, each with the step.

    Or it notes why it fails: a `torn` checkpoint, a `full` disk, or being left `alone` by another rank.
    """

    attempt: int
    node: str
    rank: int
    event: str
    step: int


class SeenSave(NamedTuple):
    """As `get` gave it while the task ran. A torn one has no step."""

    attempt: int
    step: int | None


@dataclass
class Evidence:
    """What is known without asking the cluster. `entries` and `saves` are by job and task."""

    acknowledged: set[str] = field(default_factory=set)
    unacknowledged: int = 0
    entries: dict[tuple[str, int], list[Entry]] = field(default_factory=lambda: defaultdict(list))
    saves: dict[tuple[str, int], set[SeenSave]] = field(default_factory=lambda: defaultdict(set))
    full_times: dict[str, list[tuple[float, float]]] = field(default_factory=dict)

    def read_ledger(self, ledger: Path) -> None:
        for line in ledger.read_text().splitlines():
            job, index, attempt, node, rank, event, step = line.split()
            self.entries[job, int(index)].append(Entry(int(attempt), node, int(rank), event, int(step)))

    def met_full_disk(self, attempt: AttemptView) -> bool:
        """One that never started was being prepared before its end."""
        end = attempt.ended_at.timestamp()
        start = attempt.started_at.timestamp() if attempt.started_at else end - 10
        times = (time for part in attempt.parts for time in self.full_times.get(part.node, ()))
        return any(since <= end and start <= until for since, until in times)


def audit(
    clients: dict[str, bidwire.Client], evidence: Evidence, folder: Path
) -> tuple[list[str], Counter[str]]:
    """The broken promises, and the figures."""
    admin, faults, figures = clients["owner"], [], Counter()
    stored = {job.id: clients[job.owner] for job in admin.jobs()}
    if lost := evidence.acknowledged - stored.keys():
        faults.append(f"jobs were lost: {lost}")
    if len(extra := stored.keys() - evidence.acknowledged) > evidence.unacknowledged:
        faults.append(f"jobs were never submitted: {extra}")
    for job_id, client in stored.items():
        job, printed = client.status(job_id), defaultdict(bytes)
        try:
            for output in client.logs(job_id):
                # A node adds to stderr what it left out of a checkpoint.
                if output.stream == "stdout" or not job.spec.checkpoint:
                    printed[output.index, output.attempt, output.rank] += output.data
            if job.spec.outputs:
                figures["results were fetched"] += len(client.get(job_id, folder))
        except bidwire.BidwireError as error:
            faults.append(f"job {job_id} cannot be read: {error}")
        for task in job.tasks:
            key = job_id, task.index
            found = [*run_faults(job.spec, task, evidence.entries[key], evidence)]
            found += save_faults(task, evidence.entries[key], evidence.saves[key])
            if task.state == "succeeded":
                found += result_faults(job, task, printed, folder / str(task.index))
            faults += [f"task {task.index} of {job_id} {it}: {evidence.entries[key]}, {task}" for it in found]
            figures.update(_figures(job.spec, task, evidence.entries[key], evidence.saves[key]))
        shutil.rmtree(folder, ignore_errors=True)
    faults += [f"{node.name} is not idle: {node}" for node in admin.nodes() if node.free != node.total]
    if not figures["attempts resumed from a save"]:
        faults.append("no attempt resumed from a save, so checkpoints were not tested")
    return faults, figures


def _figures(spec: JobSpec, task: TaskView, entries: list[Entry], saves: set[SeenSave]) -> dict[str, int]:
    resumed = len({entry.attempt for entry in entries if entry.event == "start" and entry.step})
    states = Counter(attempt.state for attempt in task.attempts)
    return {
        "tasks": 1,
        "tasks succeeded": int(task.state == "succeeded"),
        "tasks had checkpoints": int(bool(spec.checkpoint)),
        "tasks ran across nodes": int(spec.nodes > 1),
        "attempts were lost": states["lost"],
        "attempts were preempted": states["preempted"],
        "attempts failed or were handed back": states["failed"] + states["cancelled"],
        "attempts resumed from a save": resumed,
        "of those ran across nodes": resumed * (spec.nodes > 1),
        "saves were fetched while their tasks ran": len(saves),
    }


def run_faults(spec: JobSpec, task: TaskView, entries: list[Entry], evidence: Evidence) -> Iterator[str]:
    """It runs where and as often as the cluster says, all its ranks together, and again only for a cause."""
    if task.state != "succeeded":
        yield "did not succeed"
        return
    ran = [entry[:3] for entry in entries if entry.event == "start"]
    known = {(a.number, part.node, rank) for a in task.attempts for rank, part in enumerate(a.parts)}
    if len(ran) > len(set(ran)) or not set(ran) <= known:
        yield "ran more often than the cluster knows"
    for attempt in task.attempts:
        own = [entry for entry in entries if entry.attempt == attempt.number]
        started = sum(entry.event == "start" for entry in own)
        if len({part.node for part in attempt.parts}) != spec.nodes:
            yield f"was not given {spec.nodes} nodes in attempt {attempt.number}"
        if attempt is task.attempts[-1]:
            if started < spec.nodes:
                yield "has a result from an attempt that did not run on all its nodes"
        elif attempt.state == "failed" and 0 < started < spec.nodes and not evidence.met_full_disk(attempt):
            yield f"started in part in attempt {attempt.number}"
        elif not _had_cause_to_end(spec, attempt, evidence):
            yield f"ran again after attempt {attempt.number}, for no cause"


def _had_cause_to_end(spec: JobSpec, attempt: AttemptView, evidence: Evidence) -> bool:
    error = attempt.error or ""
    if attempt.state == "lost":
        return "its node was silent" in error
    if attempt.state == "preempted":
        return spec.is_preemptible
    if spec.nodes > 1 and ("handed back unstarted" in error or "cannot reach rank 0" in error):
        return True
    return attempt.state == "failed" and evidence.met_full_disk(attempt)


def save_faults(task: TaskView, entries: list[Entry], seen: set[SeenSave]) -> Iterator[str]:
    """No attempt starts behind a save that was fetched, resumed from, or made on a stop in good order."""
    if any(entry.event == "torn" for entry in entries):
        yield "resumed from a torn save"
        return
    if any(save.step is None for save in seen):
        yield "had a torn save fetched"
    starts = [entry for entry in entries if entry.event == "start"]
    saves = {*seen, *(SeenSave(entry.attempt, entry.step) for entry in starts)}
    for attempt in task.attempts:
        stops = [entry.step for entry in entries if (entry.attempt, entry.event) == (attempt.number, "stop")]
        if stops and all((part.state, part.exit_code) == ("preempted", 0) for part in attempt.parts):
            saves.add(SeenSave(attempt.number, stops[0]))
    for start in starts:
        reached = max((save.step or 0 for save in saves if save.attempt < start.attempt), default=0)
        if start.step < reached:
            yield f"resumed at step {start.step} in attempt {start.attempt}, after a save of step {reached}"
    if len({(start.attempt, start.step) for start in starts}) > len({start.attempt for start in starts}):
        yield "had ranks that resumed at different steps"


def result_faults(
    job: JobStatus, task: TaskView, printed: dict[tuple[int, int, int], bytes], folder: Path
) -> Iterator[str]:
    """The output and the files are whole, and are those of the accepted attempt."""
    accepted = task.attempts[-1]
    for rank, part in enumerate(accepted.parts):
        if (output := printed[task.index, accepted.number, rank]) != b"first\nlast of %d\n" % task.index:
            yield f"has the output {output!r}"
        run = f"{job.id} {task.index} {accepted.number} {part.node}".encode()
        if job.spec.checkpoint:
            path, wanted = folder / MODEL / str(rank), b"%s %d" % (run, STEPS)
        else:
            path, wanted = folder / "out", b"%s\n%s" % (run, DATA)
        if job.spec.outputs and not (path.exists() and path.read_bytes() == wanted):
            yield f"lacks rank {rank}'s whole result"
    saved = folder / CHECKPOINT
    if job.spec.checkpoint and not (saved.exists() and step_in(saved, job.spec.nodes) == STEPS):
        yield "lacks its last save"
