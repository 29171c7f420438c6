"""Which nodes to keep for a starved task across nodes. It gets all that it needs, or none."""

from collections.abc import Iterable, Iterator
from itertools import islice

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.planning.forecast import outgrows
from bidwire_requester.planning.members import Team, teams_of
from bidwire_requester.planning.reservations import forecast_on, is_smaller, must_yield, willing_nodes
from bidwire_requester.queue.waiting import QueuedJob, Shape
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_shared.model.resources import fits

# Beyond those that it needs, only so many of a team's emptiest nodes get a forecast.
_FORECASTS = 32


def going_before(
    cluster: SchedulerState, queued: QueuedJob, ahead: Iterable[Shape], patience_s: float
) -> Iterator[QueuedJob]:
    """The one-node jobs whose turn it is first, out of the shapes `ahead` of it in the queue.

    Its owner's smaller tasks must not keep it from its turn. So an older array does not count while it is
    getting on, nor do jobs that only wait behind that, nor does an owner who leads by only a task each,
    or whose job gets on just as those smaller tasks do.
    """
    order, line = cluster.queue.order, queued.shape.owners_line
    owner, share = line.owner, cluster.queue.shares.share
    own = [s for gpus in (True, False) for _, s in order.line(owner, gpus).shapes if s.key.nodes == 1]
    step = max((share(shape.owner, shape.use, line.of_gpus) for shape in own), default=0.0)

    def gets_on(shape: Shape) -> bool:
        return cluster.clock.mono < shape.awarded_at + patience_s

    getting_on: list[Shape] = []
    for shape in ahead:
        if shape.key.nodes > 1 or not (other := shape.head()):
            continue
        if shape.owners_line.owner is owner:
            if gets_on(shape):
                getting_on.append(shape)
            is_starved = all(is_smaller(each, shape) for each in getting_on)
            if is_starved or not must_yield(cluster, other, queued):
                yield other
        elif not (gets_on(shape) and any(map(gets_on, own))):
            lead = order.score(line) - order.score(shape.owners_line)
            if not own or lead > step + share(shape.owner, shape.use, shape.owners_line.of_gpus):
                yield other


def nodes_to_reserve(
    cluster: SchedulerState, queued: QueuedJob, willing: list[NodeState], before: Iterable[QueuedJob]
) -> list[NodeState]:
    """Out of the `willing` nodes, and none that a job which goes `before` it waits for.

    Some may be reserved for another job, which then has to give way. None is, if that is across nodes too and
    need not: so two of them never each hold what the other waits for.
    """
    holders = dict.fromkeys(cluster.reserved[node] for node in willing if node in cluster.reserved)
    if any(its.shape.key.nodes > 1 and must_yield(cluster, queued, its) for its in holders):
        return []
    need, count, nodes = queued.request.need, queued.job.spec.nodes, dict.fromkeys(willing)
    for other in before:
        # Where it could never start, it does not wait.
        is_sure = not outgrows(other.request.need, need)
        for node in list(willing_nodes(cluster, other, list(nodes))):
            if is_sure or forecast_on(cluster, node, other.request.need):
                del nodes[node]
        if len(nodes) < count:
            return []
    if not any(_is_crowded(cluster, node, queued.shape) for node in nodes):
        return []
    teams: dict[Team, list[NodeState]] = {}
    for node in sorted(nodes, key=lambda n: (-sum(n.room.gpu_milli) * need.gpu_count, -n.room.cpu_milli)):
        for team in _teams(node, queued):
            teams.setdefault(team, []).append(node)
    choices = []
    for team, its in teams.items():
        found = ((ahead.distance, node) for node in its if (ahead := forecast_on(cluster, node, need)))
        first = sorted(islice(found, count + _FORECASTS), key=lambda pair: pair[0])[:count]
        if len(first) == count:
            choices.append(((team.models is None, first[-1][0]), [node for _, node in first]))
    return min(choices, key=lambda choice: choice[0], default=(None, []))[1]


def exchanges(
    cluster: SchedulerState, queued: QueuedJob, opened: Iterable[NodeState]
) -> Iterator[tuple[NodeState, NodeState]]:
    """Pairs of a reserved node that it still waits for, and one that has room now and could stand in."""
    need, kept = queued.request.need, cluster.reserved_for(queued)
    free = [
        node for node in opened if node not in cluster.reserved and fits(node.info.hardware, node.room, need)
    ]
    if not free:
        return
    alike, any_model = zip(*(_teams(node, queued) for node in kept), strict=True)
    team = alike[0] if len(set(alike)) == 1 else any_model[0]
    found = ((ahead, node) for node in kept if (ahead := forecast_on(cluster, node, need)) and ahead.awaited)
    latest_first = (node for _, node in sorted(found, key=lambda pair: pair[0].distance, reverse=True))
    standing_in = (node for node in willing_nodes(cluster, queued, free) if team in _teams(node, queued))
    yield from zip(latest_first, standing_in, strict=False)


def _teams(node: NodeState, queued: QueuedJob) -> tuple[Team, Team]:
    return teams_of(node.info, range(len(node.info.hardware.gpus)) if queued.request.need.gpu_count else ())


def _is_crowded(cluster: SchedulerState, node: NodeState, shape: Shape) -> bool:
    """Only smaller tasks can starve it: any other leaves it enough when it ends."""
    jobs = cluster.queue.jobs
    return any(is_smaller(jobs[each.job].shape, shape) for each in cluster.state.live[node.name].values())
