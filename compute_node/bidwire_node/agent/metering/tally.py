"""Adds up one attempt's use from looks at its processes and its GPUs."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from bidwire_node.agent.metering.processes import Processes
from bidwire_shared.model.usage import IDLE_PERCENT, MAX_POINTS, GpuUse, Sample, Usage

_Number = TypeVar("_Number", int, float)


class Tally(Struct):
    """It is stored, so that the next agent goes on with it. Times are seconds since the Unix epoch."""

    started_at: float
    main_pid: int = 0
    # The time of each subtree at the last look, and of those that have gone but for the main one's.
    subtrees: dict[int, float] = {}
    gone_cpu_s: float = 0.0
    main_cpu_s: float = 0.0
    cpu_s: float | None = None
    peak_bytes: int | None = None
    gpu_percent_sum: float = 0.0
    gpu_looks: int = 0
    peak_gpu_bytes: int | None = None
    gpus: list[GpuUse] = []
    # By device.
    idle_since: dict[int, float] = {}
    # Since the last sample.
    recent_percents: list[float] = []
    recent_gpu_bytes: int | None = None
    now: Sample | None = None
    samples: list[Sample] = []
    period_s: float = 1.0

    def add_gpus(self, at: float, gpus: list[GpuUse]) -> None:
        percents = [use.percent for use in gpus if use.percent is not None]
        if percents:
            self.recent_percents.append(mean := sum(percents) / len(percents))
            self.gpu_percent_sum, self.gpu_looks = self.gpu_percent_sum + mean, self.gpu_looks + 1
        fullest = _most(use.memory_bytes for use in gpus)
        self.peak_gpu_bytes = _most((self.peak_gpu_bytes, fullest))
        self.recent_gpu_bytes = _most((self.recent_gpu_bytes, fullest))
        idle = (use.device for use in gpus if use.percent is not None and use.percent < IDLE_PERCENT)
        self.idle_since = {device: self.idle_since.get(device, at) for device in idle}
        self.gpus = [GpuUse(it.device, it.percent, it.memory_bytes, self._idle_s(it, at)) for it in gpus]

    def _idle_s(self, use: GpuUse, at: float) -> float | None:
        return None if use.percent is None else max(at - self.idle_since.get(use.device, at), 0.0)

    def add(self, at: float, processes: Processes | None) -> None:
        """Makes a sample of this and of the GPUs' looks since the last."""
        since = self.now.at if self.now else self.started_at
        cpu_milli = most_bytes = None
        if processes:
            spent_s = self._add_cpu(processes.cpu_s)
            cpu_milli = round(1000 * spent_s / (at - since)) if at > since else None
            # A process's own peak belongs to this period only if it is news.
            risen_bytes = processes.peak_bytes if processes.peak_bytes > (self.peak_bytes or 0) else 0
            most_bytes = max(processes.memory_bytes, processes.resident_bytes, risen_bytes)
            self.peak_bytes = max(self.peak_bytes or 0, most_bytes)
        elif not self.gpus:
            return
        percents = self.recent_percents or [use.percent for use in self.gpus if use.percent is not None]
        gpu_bytes = _most((self.recent_gpu_bytes, *(use.memory_bytes for use in self.gpus)))
        percent = round(sum(percents) / len(percents), 1) if percents else None
        self.now = Sample(at, cpu_milli, processes.memory_bytes if processes else None, percent, gpu_bytes)
        self.recent_percents, self.recent_gpu_bytes = [], None
        # The series measures memory as the peak does. `now` is added to other tasks', so it has no files.
        self._append(replace(self.now, memory_bytes=most_bytes))
        while len(self.samples) > MAX_POINTS:
            samples, self.samples, self.period_s = self.samples, [], 2 * self.period_s
            for sample in samples:
                self._append(sample)

    def add_last_peak(self, reaped: Usage | None) -> None:
        """One that came after the last look is known only to the keeper."""
        peak_bytes = reaped.peak_memory_bytes if reaped else None
        if self.samples and peak_bytes and peak_bytes > (self.peak_bytes or 0):
            self.samples[-1] = replace(self.samples[-1], memory_bytes=peak_bytes)

    def _add_cpu(self, subtrees: dict[int, float]) -> float:
        """A top process takes its time with it when it ends, less that of the orphans that it leaves."""
        before = self.cpu_s or 0.0
        gone_s = sum(spent for pid, spent in self.subtrees.items() if pid not in subtrees)
        orphans_s = sum(spent for pid, spent in subtrees.items() if pid not in self.subtrees)
        self.gone_cpu_s += max(gone_s - orphans_s, 0.0)
        self.subtrees = subtrees
        if self.main_pid in subtrees:
            self.main_cpu_s = subtrees[self.main_pid]
        self.cpu_s = max(self.gone_cpu_s + sum(subtrees.values()), before)
        return self.cpu_s - before

    def _append(self, sample: Sample) -> None:
        samples = self.samples
        start = samples[-2].at if len(samples) > 1 else self.started_at
        if samples and samples[-1].at - start < self.period_s:
            samples[-1] = _merged(start, samples[-1], sample)
        else:
            samples.append(sample)

    def usage(self, reaped: Usage | None = None, misses_orphans: bool = False) -> Usage | None:
        """`reaped` is the keeper's exact count, which in a sandbox `misses_orphans`."""
        reaped = reaped or Usage()
        cpu_s = reaped.cpu_s
        if cpu_s is not None and misses_orphans:
            cpu_s += max((self.cpu_s or 0.0) - self.main_cpu_s, 0.0)
        found = Usage(
            _most((self.cpu_s, cpu_s)),
            _most((self.peak_bytes, reaped.peak_memory_bytes)),
            round(self.gpu_percent_sum / self.gpu_looks, 1) if self.gpu_looks else None,
            self.peak_gpu_bytes,
        )
        return None if found == Usage() else found


def _most(values: Iterable[_Number | None]) -> _Number | None:
    return max((value for value in values if value is not None), default=None)


def _merged(start: float, first: Sample, second: Sample) -> Sample:
    weight = min(max((second.at - first.at) / max(second.at - start, 1e-9), 0.0), 1.0)

    def mean(
        one: _Number | None, other: _Number | None, rounded: Callable[[float], _Number]
    ) -> _Number | None:
        if one is None or other is None:
            return other if one is None else one
        return rounded(one + (other - one) * weight)

    return Sample(
        second.at,
        mean(first.cpu_milli, second.cpu_milli, round),
        _most((first.memory_bytes, second.memory_bytes)),
        mean(first.gpu_percent, second.gpu_percent, lambda percent: round(percent, 1)),
        _most((first.gpu_memory_bytes, second.gpu_memory_bytes)),
    )
