"""`bidwire why`: explains why a job waits, or runs where it does."""

import click

from bidwire.cli.display.output import (
    local_time,
    print_json,
    print_lines,
    print_table,
    say,
    time_between,
)
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.units import plural
from bidwire_shared.protocol.auction_views import Explanation, NodeVerdict, VerdictGroup
from bidwire_shared.protocol.bid_line import bid_line

_MAX_NODES_LISTED = 20


@click.command()
@click.argument("job")
@click.option("--node", metavar="NODE", help="Show each ranker's reason for this node.")
@client_command
async def why(client: AsyncClient, job: str, node: str | None, as_json: bool) -> None:
    """Explain why a job waits, or runs where it does.

    Shows who is ahead, when it should start, the rankers that tell the nodes apart (-1 excludes one), and
    the latest bids.

    \b
    Example:
      bidwire why sweep --node gpu-7
    """
    explanation = await client.why(job, node=node)
    if as_json:
        print_json(explanation)
        if len(explanation.nodes) < sum(group.count for group in explanation.groups):
            say(f"`nodes` has the {len(explanation.nodes)} best ranked, and `groups` counts all: see --node")
    else:
        print_explanation(explanation, in_detail=node is not None)


def print_explanation(explanation: Explanation, in_detail: bool) -> None:
    print_lines(f"job {explanation.id} ({explanation.state}): {explanation.summary}")
    if explanation.ahead:
        print_lines(f"{plural(explanation.ahead, 'waiting job')} ahead of it")
    if starts_by := explanation.starts_by:
        left = time_between(None, starts_by)
        print_lines(
            f"it should start by {local_time(starts_by)} (in {left}), going by running tasks' timeouts"
        )
    if in_detail:
        for verdict in explanation.nodes:
            _print_verdict(verdict)
    elif sum(group.count for group in explanation.groups) > _MAX_NODES_LISTED:
        _print_groups(explanation.groups)
    elif explanation.nodes:
        _print_ranks(explanation.nodes)
    if explanation.bids:
        print_lines("", *map(bid_line, explanation.bids))


def _print_verdict(verdict: NodeVerdict) -> None:
    print_lines("", f"{verdict.node} (total {verdict.total}): {verdict.reason}", "")
    rows = ([ranker, rank, verdict.rank_reasons.get(ranker)] for ranker, rank in verdict.ranks.items())
    print_table(["RANKER", "RANK", "REASON"], rows)


def _print_groups(groups: list[VerdictGroup]) -> None:
    print_lines("")
    print_table(["NODES", "REASON", "SUCH AS"], ([g.count, g.reason, ", ".join(g.examples)] for g in groups))
    print_lines("--node NODE shows each ranker's verdict on one node")


def _print_ranks(verdicts: list[NodeVerdict]) -> None:
    """A ranker gets a column only if it excludes a node, or tells two apart."""
    ranks = {ranker: {verdict.ranks.get(ranker) for verdict in verdicts} for ranker in verdicts[0].ranks}
    rankers = [ranker for ranker, its in ranks.items() if len(its) > 1 or -1 in its]
    print_lines("")
    print_table(
        ["NODE", "TOTAL", *rankers, "REASON"],
        ([v.node, v.total, *map(v.ranks.get, rankers), v.reason] for v in verdicts),
    )
