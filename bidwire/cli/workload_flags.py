"""The flags that say what `simulate` and `plan` replay, and by which rules."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bidwire.cli.display.output import say
from bidwire.cli.flags import combined
from bidwire.cli.flags.cluster import cluster_flags
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import parse_duration

if TYPE_CHECKING:
    from bidwire.simulator.workload import Workload

INPUT = click.Path(path_type=Path)
OUTPUT = click.Path(path_type=Path, dir_okay=False)

source_flags = combined(
    click.option("--nodes", type=INPUT, help="A CSV file, or a file or folder of Kubernetes manifests."),
    click.option("--jobs", type=INPUT, help="The same, for the jobs."),
    click.option(
        "--history",
        metavar="DURATION",
        help="Instead, the live cluster's nodes and its jobs of that long, such as 30d. Implies --timed.",
    ),
    click.option(
        "--sample", is_flag=True, help="Use the small generated cluster and trace that come with Bidwire."
    ),
)
rule_flags = combined(
    click.option(
        "--timed", is_flag=True, help="Honour arrival and end times, queue jobs, and report their waits."
    ),
    click.option(
        "--reserve-after",
        metavar="DURATION",
        help="With --timed: a job that has waited so long reserves a node. Or never. Default: 30s.",
    ),
    click.option(
        "--timeouts",
        is_flag=True,
        help="With --timed: take each job's duration as its timeout, so that short ones can backfill.",
    ),
    click.option(
        "--order",
        type=click.Choice(["fair", "fifo"], case_sensitive=False),
        help="With --timed: share the cluster among the trace's owners, or ignore them. Default: fair.",
    ),
    click.option(
        "--checkpoint-every",
        metavar="DURATION",
        help="With --timed: every job saves so often, and so may be preempted or moved.",
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For draws and ties. Default: 0."
    ),
    cluster_flags,
)


def read_workload(
    flags: Mapping[str, Any], timed: bool, outputs: Sequence[Path], *others: Path
) -> "Workload":
    """It first checks the flags, and that `outputs` can be written and are not its files or `others`."""
    from bidwire.jobfile.values import inside
    from bidwire.simulator import inputs
    from bidwire.simulator.history import from_history
    from bidwire.simulator.workload import from_files

    nodes, jobs, history = flags["nodes"], flags["jobs"], flags["history"]
    if flags["sample"]:
        nodes, jobs = nodes or inputs.SAMPLE_NODES, jobs or inputs.SAMPLE_JOBS
    if history is not None and (nodes or jobs):
        raise InputError("--history takes both nodes and jobs from the cluster: leave the files out")
    if history is None and not (nodes and jobs):
        raise InputError("give both --nodes and --jobs, or --history 30d, or try --sample")
    rules = _rules(flags, timed or history is not None)
    _check_outputs(outputs, [*filter(None, (nodes, jobs)), *others])
    if history is None:
        workload = from_files(nodes, jobs, timed)
    else:
        from bidwire.cli.session import with_client
        from bidwire.client.buying import read_history

        with inside("--history"):
            span_s = _above_zero(history, "30d")
        workload = from_history(with_client(flags, lambda client: read_history(client, span_s)))
    for note in workload.notes:
        say(note)
    return workload._replace(timing=workload.timing and workload.timing._replace(**rules))


def _rules(flags: Mapping[str, Any], timed: bool) -> dict[str, Any]:
    """What the flags change of a `Timing`."""
    from bidwire.jobfile.values import inside

    for name in ("timeouts", "reserve_after", "order", "checkpoint_every"):
        if not timed and flags[name] not in (None, False):
            raise InputError(f"--{name.replace('_', '-')} is about jobs that wait: add --timed")
    rules = {"timeouts": flags["timeouts"], "fair": flags["order"] != "fifo"}
    if (delay := flags["reserve_after"]) is not None:
        try:
            rules["reserve_after_s"] = math.inf if delay.strip().lower() == "never" else parse_duration(delay)
        except InputError as error:
            raise InputError(f"--reserve-after takes a duration or never: {error}") from None
    if (every := flags["checkpoint_every"]) is not None:
        with inside("--checkpoint-every"):
            rules["checkpoint_every_s"] = _above_zero(every, "15m")
    return rules


def _above_zero(text: str, example: str) -> float:
    if not (seconds := parse_duration(text)):
        raise InputError(f"give a time above 0, such as {example}")
    return seconds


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
