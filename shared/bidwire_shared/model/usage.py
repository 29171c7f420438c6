"""What tasks were measured to use, and the metrics that they reported. None always means not measured."""

from typing import Annotated

from msgspec import Meta

from bidwire_shared.wire import Amount, Seconds, Wire

MAX_METRICS = 32
MAX_METRIC_NAME = 64
# A series that would have more is thinned to half.
MAX_POINTS = 240
# A GPU that works for less of the time counts as idle.
IDLE_PERCENT = 5.0
# From then on, it is named with its holder.
NOTABLY_IDLE_S = 60.0

Percent = Annotated[float, Meta(ge=0, le=100)]
MetricName = Annotated[str, Meta(min_length=1, max_length=MAX_METRIC_NAME)]
# A float may be NaN or infinite, which JSON shows as null.
MetricValue = Annotated[int, Meta(ge=-(2**53), le=2**53)] | float


class Usage(Wire, array_like=True):
    """An attempt's use since its start."""

    cpu_s: Seconds | None = None
    peak_memory_bytes: Amount | None = None
    gpu_percent: Percent | None = None
    peak_gpu_memory_bytes: Amount | None = None


class Metrics(Wire, array_like=True):
    """The last value of each, and how many lines were not taken whole."""

    values: Annotated[dict[MetricName, MetricValue], Meta(max_length=MAX_METRICS)]
    skipped_lines: Amount = 0


class GpuUse(Wire, array_like=True):
    """Of one device, by an attempt or by all. `idle_s` is for how long the attempt has left it idle."""

    device: Amount
    percent: Percent | None = None
    memory_bytes: Amount | None = None
    idle_s: Seconds | None = None


class Sample(Wire, array_like=True):
    """An attempt's use in the period up to `at`: the means of CPU and GPU, and the most of memory."""

    at: Seconds
    cpu_milli: Amount | None = None
    memory_bytes: Amount | None = None
    gpu_percent: Percent | None = None
    gpu_memory_bytes: Amount | None = None


class Point(Wire, array_like=True):
    """One value of a metric, with the `step` on its line."""

    at: Seconds
    value: MetricValue
    step: MetricValue | None = None


class History(Wire):
    """An attempt over time. `skipped_lines` counts the lines of its metrics that were not taken whole."""

    samples: Annotated[list[Sample], Meta(max_length=MAX_POINTS + 1)] = []
    metrics: Annotated[
        dict[MetricName, Annotated[list[Point], Meta(max_length=MAX_POINTS + 1)]],
        Meta(max_length=MAX_METRICS),
    ] = {}
    skipped_lines: Amount = 0
