"""A simulation's results for people and spreadsheets: the table of policies, and the placements."""

import csv
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bidwire.simulator.cluster import Place
from bidwire.simulator.replay import Run, Summary
from bidwire.simulator.trace import TraceNode
from bidwire_shared.model.resources import WHOLE_GPU, fits, whole_room
from bidwire_shared.model.units import format_duration, format_size, plural, quoted
from bidwire_shared.pricing.fragmentation import CLASSES


def table(summaries: Sequence[Summary]) -> tuple[list[str], list[list[str]]]:
    """The header and rows, with a column a policy."""
    columns = [_column(summary) for summary in summaries]
    header = ["POLICY", *(summary.policy for summary in summaries)]
    titles = max(columns, key=len)
    return header, [[title, *(column.get(title, "-") for column in columns)] for title in titles]


def _column(summary: Summary) -> dict[str, str]:
    column = {
        "GPUs allocated at 100% demand": f"{summary.allocation_at_100:.2f}%",
        "GPUs allocated at the last arrival": f"{summary.allocation_final:.2f}%",
        "jobs placed": f"{summary.placed:,}",
        "jobs rejected": f"{summary.rejected:,}",
    }
    if summary.cancelled:
        column["jobs cancelled while waiting"] = f"{summary.cancelled:,}"
    if (waits := summary.waits) and (largest := summary.waits_of_largest):
        column |= {
            "GPUs allocated over time": f"{summary.allocation_mean:.2f}%",
            "GPUs idle on reserved nodes": f"{summary.reserved_idle:.2f}%",
            "jobs that waited": f"{waits.queued:,}",
            "mean wait": format_duration(waits.mean_s),
            "median wait": format_duration(waits.p50_s),
            "95th percentile wait": format_duration(waits.p95_s),
            "longest wait": format_duration(waits.max_s),
            "largest jobs' mean wait": format_duration(largest.mean_s),
            "largest jobs' longest wait": format_duration(largest.max_s),
        }
    if real := summary.real_waits:
        column |= {
            "real mean wait": format_duration(real.mean_s),
            "real median wait": format_duration(real.p50_s),
            "real 95th percentile wait": format_duration(real.p95_s),
            "real longest wait": format_duration(real.max_s),
        }
    if within := summary.waits_within_share:
        column["95th percentile wait within share"] = format_duration(within.p95_s)
    if across := summary.waits_across_nodes:
        column["mean wait across nodes"] = format_duration(across.mean_s)
    if summary.preemptions is not None:
        column |= {"preemptions": f"{summary.preemptions:,}", "work lost": f"{summary.lost_percent:.2f}%"}
    for kind, use in summary.volumes.items():
        part = use.allocated_bytes / use.total_bytes
        column[f"{kind} volumes allocated"] = f"{part:.2%} of {format_size(use.total_bytes)}"
    column["idle GPUs"] = f"{sum(summary.fragmentation.values()) / WHOLE_GPU:,.1f}"
    return column | {f"  {name}": f"{summary.fragmentation[name] / WHOLE_GPU:,.1f}" for name in CLASSES}


def misfits(nodes: Sequence[TraceNode], run: Run) -> str | None:
    """Words for the jobs that no policy could place. A wrong unit or a misspelt model shows up here."""
    kinds = Counter(node.hardware for node in nodes)
    suited = cache(lambda need: sum(n for kind, n in kinds.items() if fits(kind, whole_room(kind), need)))
    jobs = [job for job, place in run.placements if not place and suited(job.need) < job.node_count]
    if not jobs:
        return None
    lack = (
        "too few nodes are large enough, or have"
        if suited(jobs[0].need)
        else "no node is large enough, or has"
    )
    what = "the volumes" if jobs[0].need.volumes else "the GPU model"
    return f"{lack} {what}, for {plural(len(jobs), 'job')}, such as {quoted(jobs[0].name)}"


def write_placements(path: Path, run: Run) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        columns = 4 if any(job.need.volumes for job, _ in run.placements) else 3
        writer.writerow(("name", "node", "gpus", "volumes")[:columns])
        for job, place in run.placements:
            for node, shares, _, volume_ids in (place, *place.others) if place else [Place("", ())]:
                gpus = "|".join(str(index) for index, _ in shares)
                row = job.name, node, gpus, "|".join(volume_ids)
                writer.writerow(map(_as_text, row[:columns]))


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
