"""What a job that has succeeded should ask for next time, where that differs much from what it did ask.

Every figure is that of the job's most demanding attempt, and a figure that some task lacks gives no advice.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bidwire_requester.state.durable import State
from bidwire_requester.state.entities import Attempt, Job
from bidwire_shared.model.resources import WHOLE_GPU, Resources
from bidwire_shared.model.units import format_milli, format_size
from bidwire_shared.model.usage import IDLE_PERCENT, Usage

# Of a shorter job, too few looks were had, and too little would be saved.
_LEAST_RUN_S = 2.0
_MOST_TASKS = 100_000
_REMEMBERED = 256
_HEADROOM = 1.25
_GPU_HEADROOM = 1.15
_SHARES = (100, 250, 500)
_MIB, _GIB = 2**20, 2**30


class _Run(NamedTuple):
    part: Attempt
    usage: Usage
    seconds: float


class Advisor:
    """Remembers its answers, since a page of a large job's tasks should not cost a look at them all."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, float | None], list[str]] = {}

    def advice(self, state: State, job: Job) -> list[str]:
        if job.ended_at is None or job.ended_at - job.submitted_at < _LEAST_RUN_S:
            return []
        if job.state != "succeeded" or len(job.tasks) > _MOST_TASKS:
            return []
        if (key := (job.id, job.ended_at)) not in self._known:
            if len(self._known) >= _REMEMBERED:
                del self._known[next(iter(self._known))]
            self._known[key] = advise(state, job)
        return self._known[key]


def advise(state: State, job: Job) -> list[str]:
    parts = [part for task in job.tasks.values() for attempt in task.attempts for part in attempt.parts]
    runs = [
        _Run(part, part.usage or Usage(), part.ended_at - part.started_at)
        for part in parts
        if part.started_at and part.ended_at and (part.usage or part.state == "succeeded")
    ]
    if not any(run.seconds >= _LEAST_RUN_S for run in runs):
        return []
    need, long = job.spec.resources, [run for run in runs if run.seconds >= _LEAST_RUN_S]
    return [*_for_gpus(state, need, runs), *_for_memory(need, runs, long), *_for_cpu(need, long)]


def _for_gpus(state: State, need: Resources, runs: list[_Run]) -> Iterator[str]:
    if not need.gpu_count or any(run.usage.peak_gpu_memory_bytes is None for run in runs):
        return
    peak = max(run.usage.peak_gpu_memory_bytes or 0 for run in runs)
    percents = [run.usage.gpu_percent for run in runs if run.usage.gpu_percent is not None]
    busiest = max(percents, default=0.0)
    if not peak:
        if len(percents) == len(runs) and busiest < IDLE_PERCENT:
            yield "it never used a GPU: leave `--gpu` out, or check that the program finds one"
        return
    if need.gpu_count > 1:
        if len(percents) == len(runs) and busiest * need.gpu_count <= 100:
            yield f"its {need.gpu_count} GPUs were {busiest:.0f}% busy on average: fewer may do"
        return
    sizes = [_device_bytes(state, run.part) for run in runs]
    if not all(sizes):
        return
    least = WHOLE_GPU * peak * _GPU_HEADROOM / min(sizes)
    held = min(run.part.shares[0][1] for run in runs)
    if share := next((milli for milli in _SHARES if least <= milli <= held / 2), None):
        but = f", but it kept the GPU {busiest:.0f}% busy, so sharing would slow it" * (10 * busiest > share)
        # That flag takes the share that gives as much, on any card.
        flag = f"--gpu-memory {_size(peak * _GPU_HEADROOM)}" if need.gpu_memory_bytes else ""
        flag = f"--gpu {format_milli(share)} {flag}".strip()
        yield f"peak {format_size(peak)} of GPU memory: `{flag}` would do{but}"


def _device_bytes(state: State, part: Attempt) -> int:
    """0 if the node or the card has gone since."""
    node = state.nodes.get(part.node)
    devices = dict(zip(node.info.gpu_ids, node.info.hardware.gpus, strict=True)) if node else {}
    device = devices.get(part.gpu_ids[0]) if part.gpu_ids else None
    return device.memory_bytes if device else 0


def _for_memory(need: Resources, runs: list[_Run], long: list[_Run]) -> Iterator[str]:
    # A short process without a figure was smaller than the keeper.
    if any(run.usage.peak_memory_bytes is None for run in long) or any(it.usage.cpu_s is None for it in runs):
        return
    peak = max(run.usage.peak_memory_bytes or 0 for run in runs)
    enough, found = max(peak * _HEADROOM, 128 * _MIB), f"peak {format_size(peak)} of memory"
    if need.memory_bytes >= max(2 * enough, enough + 256 * _MIB):
        yield f"{found}: `--memory {_size(enough)}` would do"
    elif not need.memory_bytes and peak >= _GIB:
        yield f"{found}, with none asked for: `--memory {_size(enough)}` would keep that free for it"


def _for_cpu(need: Resources, runs: list[_Run]) -> Iterator[str]:
    if any(run.usage.cpu_s is None for run in runs):
        return
    cores = max((run.usage.cpu_s or 0) / run.seconds for run in runs)
    found = f"{cores:.1f} CPUs on average"
    if 2000 * (enough := max(math.ceil(cores * _HEADROOM), 1)) <= need.cpu_milli:
        yield f"{found}: `--cpu {enough}` would do"
    elif cores >= 1.5 and 1000 * cores >= 2 * need.cpu_milli * 0.9:
        yield f"{found}, with {format_milli(need.cpu_milli)} asked for: ask for `--cpu {round(cores)}`"


def _size(size: float) -> str:
    """Rounded up to a figure that one would type."""
    steps = math.ceil(size / (128 * _MIB))
    return f"{128 * steps}MiB" if steps < 8 else f"{math.ceil(size / _GIB)}GiB"
