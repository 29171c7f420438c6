"""`bidwire simulate`: compare placement policies on a trace."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from bidwire.cli.display.output import json_flag, print_json, print_table, say
from bidwire.cli.display.progress import progress_bar
from bidwire.simulator.policies import POLICIES
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import parse_duration, plural

_INPUT = click.Path(path_type=Path)
_OUTPUT = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.option(
    "--nodes", "nodes_path", type=_INPUT, help="A CSV file, or a file or folder of Kubernetes manifests."
)
@click.option("--jobs", "jobs_path", type=_INPUT, help="The same, for the jobs.")
@click.option(
    "--sample", is_flag=True, help="Use the small generated cluster and trace that come with Bidwire."
)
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
    "--timed", is_flag=True, help="Honour arrival and end times, queue jobs, and report their waits."
)
@click.option(
    "--reserve-after",
    metavar="DURATION",
    help="With --timed: a job that has waited so long reserves a node. Or never. Default: 30s.",
)
@click.option(
    "--timeouts",
    is_flag=True,
    help="With --timed: take each job's duration as its timeout, so that short jobs backfill reserved nodes.",
)
@click.option(
    "--order",
    type=click.Choice(["fair", "fifo"], case_sensitive=False),
    help="With --timed: share the cluster among the trace's owners, or ignore them. Default: fair.",
)
@click.option(
    "--checkpoint-every",
    metavar="DURATION",
    help="With --timed: every job saves so often, and so may be preempted or moved.",
)
@click.option(
    "--bidders",
    type=click.IntRange(min=1),
    metavar="N",
    help="Ask N random nodes with room, instead of the cheapest.",
)
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="For the shuffle, the draws and ties. Default: 0.",
)
@click.option(
    "--placements",
    type=_OUTPUT,
    metavar="OUT.csv",
    help="Write each job's node and GPUs; for several policies, to OUT-POLICY.csv.",
)
@click.option("--plot", type=_OUTPUT, metavar="OUT.svg", help="Draw allocation against demand.")
@json_flag
def simulate(
    nodes_path: Path | None,
    jobs_path: Path | None,
    sample: bool,
    policies: tuple[str, ...],
    ratio: float | None,
    timed: bool,
    reserve_after: str | None,
    timeouts: bool,
    order: str | None,
    checkpoint_every: str | None,
    bidders: int | None,
    seed: int,
    placements: Path | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Compare placement policies on a trace, with the scheduler that a cluster runs.

    \b
    Examples:
      bidwire simulate --sample --inflate 1.3 --policy auto --policy fgd --policy best-fit
      bidwire simulate --nodes nodes.csv --jobs jobs.csv --timed
      bidwire simulate --nodes nodes.yaml --jobs manifests/ --placements out.csv
    """
    from bidwire.jobfile.values import inside
    from bidwire.simulator import inputs
    from bidwire.simulator.cluster import Timing
    from bidwire.simulator.replay import replay
    from bidwire.simulator.report import tables
    from bidwire.simulator.report.plot import check_plot, write_plot
    from bidwire.simulator.trace import gpu_capacity, inflate

    if sample:
        nodes_path, jobs_path = nodes_path or inputs.SAMPLE_NODES, jobs_path or inputs.SAMPLE_JOBS
    if not nodes_path or not jobs_path:
        raise InputError("give both --nodes and --jobs, or try --sample")
    if ratio is not None and not 0 < ratio < math.inf:
        raise InputError(f"--inflate {ratio:g}: give a ratio above 0, such as 1.3")
    if ratio and timed:
        raise InputError("--inflate shuffles the jobs and --timed keeps their times: choose one")
    given = {"timeouts": timeouts or None, "reserve-after": reserve_after, "order": order}
    given["checkpoint-every"] = checkpoint_every
    if not timed and (flag := next((name for name, value in given.items() if value is not None), None)):
        raise InputError(f"--{flag} is about jobs that wait: add --timed")
    timing = Timing(timeouts=timeouts, fair=order != "fifo") if timed else None
    if timing and reserve_after is not None:
        timing = timing._replace(reserve_after_s=_delay(reserve_after))
    if timing and checkpoint_every is not None:
        with inside("--checkpoint-every"):
            if not (every_s := parse_duration(checkpoint_every)):
                raise InputError("give a time above 0, such as 15m")
        timing = timing._replace(checkpoint_every_s=every_s)
    policies = POLICIES if "all" in policies else tuple(dict.fromkeys(policies))
    files = _placement_files(placements, policies)
    if plot:
        check_plot(plot)
    _check_outputs([*files, *filter(None, [plot])], [nodes_path, jobs_path])

    nodes = inputs.read_nodes(nodes_path)
    jobs = inputs.read_jobs(jobs_path, nodes, timed)
    capacity = gpu_capacity(nodes)
    if ratio:
        jobs = inflate(jobs, capacity, ratio, seed)
    runs = []
    for policy in policies:
        with progress_bar:
            arrived = partial(progress_bar.show, total=len(jobs), text=policy)
            runs.append(replay(nodes, jobs, policy, seed, timing, bidders, arrived))

    summaries = [run.summary for run in runs]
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


def _delay(text: str) -> float:
    try:
        return math.inf if text.strip().lower() == "never" else parse_duration(text)
    except InputError as error:
        raise InputError(f"--reserve-after takes a duration or never: {error}") from None


def _placement_files(path: Path | None, policies: Sequence[str]) -> list[Path]:
    if path and len(policies) > 1:
        return [path.with_name(f"{path.stem}-{policy}{path.suffix}") for policy in policies]
    return [path] if path else []


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Refuse now what would fail after a long run, or would overwrite one of its own files."""
    if len({output.resolve() for output in outputs}) < len(outputs):
        raise InputError("--placements and --plot name the same file: give each its own")
    for output in outputs:
        if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
            raise InputError(f"{output} is an input of this run: write to another file")
        if not output.parent.is_dir():
            raise InputError(f"cannot write {output}: there is no folder {output.parent}")
        if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
            raise InputError(f"cannot write {output}: choose a file that you may write")
