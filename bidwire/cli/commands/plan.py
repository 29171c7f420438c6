"""`bidwire plan`: how many of each candidate machine a workload needs."""

import sys
from pathlib import Path
from typing import Any

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines, print_table, say
from bidwire.cli.display.progress import progress_bar
from bidwire.cli.workload_flags import INPUT, OUTPUT, read_workload, rule_flags, source_flags
from bidwire_shared.model.units import parse_duration, plural


@click.command()
@source_flags
@click.option(
    "--candidates",
    type=INPUT,
    required=True,
    help="The machines to choose from: a nodes file, which may have a price column.",
)
@click.option(
    "--max-wait", metavar="DURATION", help="The longest that a job may wait. Implies --timed. Default: 0."
)
@click.option(
    "--percentile",
    type=float,
    default=100,
    metavar="P",
    help="Only P percent of the jobs have to meet the goal. Default: 100.",
)
@click.option("--plot", type=OUTPUT, metavar="OUT.svg", help="Draw waits against cost.")
@rule_flags
@json_flag
def plan(
    candidates: Path,
    max_wait: str | None,
    percentile: float,
    plot: Path | None,
    timed: bool,
    seed: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the fewest machines of each kind that give every job room, or keep its wait short.

    \b
    Examples:
      bidwire plan --history 30d --candidates offers.csv --max-wait 1h
      bidwire plan --nodes nodes.yaml --jobs manifests/ --candidates newnode/
    """
    from bidwire.jobfile.values import inside
    from bidwire.simulator.buying.candidates import read_candidates
    from bidwire.simulator.buying.search import search
    from bidwire.simulator.buying.trial import Goal
    from bidwire.simulator.report import purchases
    from bidwire.simulator.report.plot import check_plot, write_cost_plot

    with inside("--max-wait"):
        max_wait_s = 0.0 if max_wait is None else parse_duration(max_wait)
    goal = Goal.checked(max_wait_s, percentile)
    if plot:
        check_plot(plot)
    workload = read_workload(flags, timed or max_wait is not None, [plot] if plot else [], candidates)
    offers = read_candidates(candidates, workload.nodes)
    if unpriced := [offer.node.name for offer in offers if offer.price is None]:
        say(f"{candidates} gives no `price` for {', '.join(unpriced)}")
    if not as_json:
        aim = purchases.question(goal, bool(workload.timing), len(workload.jobs_on(workload.nodes)))
        say(f"what to add to {plural(len(workload.nodes), 'node')}, to {aim}")
    with progress_bar:
        findings = search(workload, offers, goal, seed, progress_bar.show, bool(plot) or not as_json)

    if as_json:
        print_json([finding.purchase for finding in findings])
    else:
        print_table(*purchases.table(findings))
        if any(finding.least.added for finding in findings):
            print_lines("")
            print_table(
                *purchases.chart(findings, goal, "█" if "utf" in sys.stdout.encoding.lower() else "#")
            )
    for note in purchases.notes(findings):
        say(note)
    if plot:
        write_cost_plot(plot, findings, goal)
