"""The rankers' verdicts on the nodes of one auction. Unlike `why`, it does not look at every node."""

from itertools import islice

from bidwire_requester.ranking.chain import cause_in, objections, rank_node
from bidwire_requester.ranking.ranker import History
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Job
from bidwire_shared.protocol import api
from bidwire_shared.protocol.auction_views import NodeVerdict, VerdictGroup
from bidwire_shared.protocol.dashboard_views import Rankings

# A cluster of up to so many nodes gets a verdict on each.
_SMALL = 16
_EXAMPLES = 5


def rankings(cluster: SchedulerState, job: Job, request: api.RankNodes) -> Rankings:
    placement = cluster.request_of(job)
    names = dict.fromkeys([*request.nodes, *(sorted(cluster.nodes) if len(cluster.nodes) <= _SMALL else ())])
    verdicts = []
    for node in filter(None, map(cluster.nodes.get, names)):
        found = rank_node(placement.demand, node.info, _history(job, node.name, request.at))
        verdicts.append(
            NodeVerdict(node.name, found.total, found.exclusion or "", found.ranks, found.reasons)
        )
    classes = [list(node_class.members) for node_class in cluster.node_index.node_classes]
    excluded: dict[str, list[str]] = {}
    for equals in ([node] for members in classes for node in members) if placement.by_name else classes:
        if equals and (causes := objections(placement.demand, equals[0].info)):
            excluded.setdefault(cause_in(causes), []).extend(node.name for node in equals)
    groups = [VerdictGroup(cause, len(its), list(islice(its, _EXAMPLES))) for cause, its in excluded.items()]
    return Rankings(len(cluster.nodes), verdicts, sorted(groups, key=lambda group: -group.count))


def _history(job: Job, node: str, at: float) -> History:
    """An auction does not name its tasks, so this is known only for a job that has one."""
    attempts = job.tasks[0].attempts if job.count == 1 and 0 in job.tasks else []
    failed = (each for each in attempts if each.node == node and each.state in ("failed", "lost"))
    return History(failures=sum((each.ended_at or at) < at for each in failed))
