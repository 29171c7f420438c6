"""`bidwire simulate`: compare placement policies on a trace."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from bidwire.cli.display.output import json_flag, print_json, print_table, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.workload_flags import OUTPUT, read_workload, rule_flags, source_flags
from bidwire.simulator.policies import POLICIES
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import plural


@click.command()
@source_flags
@click.option(
    "--policy",
    "policies",
    type=click.Choice([*POLICIES, "all"], case_sensitive=False),
    multiple=True,
    default=["auto"],
    metavar="NAME",
    help=f"Repeat it to compare policies: {', '.join(POLICIES)}, or all. Default: auto.",
)
@click.option(
    "--inflate",
    "ratio",
    type=float,
    metavar="RATIO",
    help="Shuffle the jobs, and draw from them until GPU demand is RATIO times capacity.",
)
@click.option(
    "--bidders",
    type=click.IntRange(min=1),
    metavar="N",
    help="Ask N random nodes with room, instead of the cheapest.",
)
@click.option(
    "--placements",
    type=OUTPUT,
    metavar="OUT.csv",
    help="Write each job's node and GPUs; for several policies, to OUT-POLICY.csv.",
)
@click.option("--plot", type=OUTPUT, metavar="OUT.svg", help="Draw allocation against demand.")
@rule_flags
@json_flag
def simulate(
    policies: tuple[str, ...],
    ratio: float | None,
    timed: bool,
    bidders: int | None,
    seed: int,
    placements: Path | None,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compare placement policies on a trace, with the scheduler that a cluster runs.

    \b
    Examples:
      bidwire simulate --sample --inflate 1.3 --policy auto --policy fgd --policy best-fit
      bidwire simulate --nodes nodes.csv --jobs jobs.csv --timed
      bidwire simulate --history 30d --checkpoint-every 15m
      bidwire simulate --nodes nodes.yaml --jobs manifests/ --placements out.csv
    """
    from msgspec.structs import replace

    from bidwire.simulator.replay import replay
    from bidwire.simulator.report import tables
    from bidwire.simulator.report.plot import check_plot, write_plot
    from bidwire.simulator.trace import gpu_capacity, inflate
    from bidwire.simulator.waits import summarize

    timed = timed or flags["history"] is not None
    if ratio is not None and not 0 < ratio < math.inf:
        raise InputError(f"--inflate {ratio:g}: give a ratio above 0, such as 1.3")
    if ratio and timed:
        raise InputError("--inflate shuffles the jobs and --timed keeps their times: choose one")
    policies = POLICIES if "all" in policies else tuple(dict.fromkeys(policies))
    files = _placement_files(placements, policies)
    if plot:
        check_plot(plot)
    workload = read_workload(flags, timed, [*files, *filter(None, [plot])])
    nodes, jobs, timing = workload.nodes, workload.jobs_on(workload.nodes), workload.timing
    capacity = gpu_capacity(nodes)
    if ratio:
        jobs = inflate(jobs, capacity, ratio, seed)
    runs = []
    for policy in policies:
        with progress_bar:
            arrived = partial(progress_bar.show, total=len(jobs), text=policy)
            runs.append(replay(nodes, jobs, policy, seed, timing, bidders, arrived))

    real = summarize(workload.real_waits.values()) if workload.real_waits else None
    summaries = [replace(run.summary, real_waits=real) for run in runs]
    if as_json:
        print_json(summaries)
    else:
        demand = sum(job.gpu_demand for job in jobs)
        load = f", which ask for {demand / capacity:.0%} of the GPUs" if capacity and not timed else ""
        cluster = f"{plural(len(nodes), 'node')}, {plural(capacity // 1000, 'GPU')}"
        say(f"{cluster} and {plural(len(jobs), 'job')}{load}")
        print_table(*tables.table(summaries))
    if misfits := tables.misfits(nodes, runs[0]):
        say(misfits)
    for path, run in zip(files, runs, strict=False):
        tables.write_placements(path, run)
    if len(files) > 1:
        say(f"wrote {', '.join(map(str, files))}")
    if plot:
        write_plot(plot, runs, timed)


def _placement_files(path: Path | None, policies: Sequence[str]) -> list[Path]:
    if path and len(policies) > 1:
        return [path.with_name(f"{path.stem}-{policy}{path.suffix}") for policy in policies]
    return [path] if path else []
