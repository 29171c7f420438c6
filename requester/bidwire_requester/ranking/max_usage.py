"""Ranks a node by whether one task fits its hardware when idle, and its per-job maximum."""

from collections.abc import Iterator

from bidwire_requester.ranking.ranker import EXCLUDED, NEUTRAL, SUITED, Demand, History, RankerResult
from bidwire_shared.model.node_info import JobLimits, NodeInfo
from bidwire_shared.model.resources import (
    Hardware,
    Resources,
    is_slice,
    model_matches,
    share_of,
)
from bidwire_shared.model.units import describe_milli, exact_size, format_milli, format_size, plural


def rank_max_usage(demand: Demand, info: NodeInfo, history: History) -> RankerResult:
    need, hardware = demand.resources, info.hardware
    if lacks := " and ".join(_hardware_lacks(need, hardware)):
        return RankerResult(EXCLUDED, lacks, "ask for less, or add a node that has it")
    if info.job_limits is None:
        return RankerResult(NEUTRAL, "the node states no per-job maximum")
    if not (need.cpu_milli or need.memory_bytes or need.disk_bytes or need.gpu_count):
        return RankerResult(NEUTRAL, "the job asks for no resources")
    if over := _over_limits(need, hardware, info.job_limits):
        excess = (
            f"a task needs {wanted} but the node's per-job maximum is {most}" for _, wanted, most in over
        )
        flags = " and ".join(f"--max-job-{name}" for name, _, _ in over)
        return RankerResult(EXCLUDED, " and ".join(excess), f"ask for less, or raise its {flags}")
    return RankerResult(SUITED, "a task fits the node's per-job maximum")


def _sizes(wanted: int, held: int) -> tuple[str, str]:
    """Never "needs 16GiB, has 16GiB": where rounding hides the difference, give more digits."""
    if format_size(wanted) != format_size(held):
        return format_size(wanted), format_size(held)
    if wanted >> 20 != held >> 20:
        return f"{wanted >> 20}MiB", f"{held >> 20}MiB"
    return exact_size(wanted), exact_size(held)


def _shortfalls(need: Resources, most: Hardware | JobLimits) -> Iterator[tuple[str, str, str]]:
    """For each of CPU, memory and disk that falls short: its name, the need, and the most there is."""
    if need.cpu_milli > most.cpu_milli:
        yield "cpu", describe_milli(need.cpu_milli, "CPU"), format_milli(most.cpu_milli)
    for name, wanted, held in (
        ("memory", need.memory_bytes, most.memory_bytes),
        ("disk", need.disk_bytes, most.disk_bytes),
    ):
        if wanted > held:
            wanted_text, held_text = _sizes(wanted, held)
            yield name, f"{wanted_text} of {name}", held_text


def _hardware_lacks(need: Resources, hardware: Hardware) -> Iterator[str]:
    for _, wanted, held in _shortfalls(need, hardware):
        yield f"a task needs {wanted} but the node has {held}"
    if need.gpu_count and (lack := _gpu_lack(need, hardware)):
        yield lack


def _gpu_lack(need: Resources, hardware: Hardware) -> str | None:
    suitable = sum(share_of(device, need) is not None for device in hardware.gpus)
    if suitable >= need.gpu_count:
        return None
    if not hardware.gpus:
        return "a task needs a GPU but the node has none"
    if suitable:
        kind = "" if suitable == len(hardware.gpus) else " of the wanted model and memory"
        return f"a task needs {plural(need.gpu_count, 'GPU')} but the node has {suitable}{kind}"
    of_model = [
        device
        for device in hardware.gpus
        if not need.gpu_models or any(model_matches(wanted, device.model) for wanted in need.gpu_models)
    ]
    if not of_model:
        models = ", ".join(sorted({device.model for device in hardware.gpus}))
        return f"a task needs the GPU model {' or '.join(need.gpu_models)} but the node has {models}"
    if not need.gpu_models and need.gpu_count > 1 and all(is_slice(device) for device in of_model):
        return (
            f"a task needs {need.gpu_count} GPUs but the node has only MIG slices, which cannot work together"
        )
    largest = max(device.memory_bytes for device in of_model)
    wanted, held = _sizes(need.gpu_memory_bytes, largest)
    has = f"have at most {held}" if largest else "do not state their memory"
    return f"a task needs {wanted} of GPU memory but the node's GPUs {has}"


def _over_limits(need: Resources, hardware: Hardware, limits: JobLimits) -> list[tuple[str, str, str]]:
    shortfalls = list(_shortfalls(need, limits))
    if need.gpu_count:
        # With gpu_memory, the share depends on the device. The smallest is what the node could offer.
        shares = sorted(share for device in hardware.gpus if (share := share_of(device, need)))
        if (least := sum(shares[: need.gpu_count])) > limits.gpu_milli:
            shortfalls.append(("gpu", describe_milli(least, "GPU"), format_milli(limits.gpu_milli)))
    return shortfalls
