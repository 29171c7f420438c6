"""Sends each node its awards and stops, again and again until it has acted on them.

Awards are numbered for each node. A stop is safe to repeat, so it needs no place in that order.
"""

from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from bidwire_requester.nodes.node_state import NodeState
from bidwire_requester.scheduler_state import SchedulerState
from bidwire_requester.state.entities import Job
from bidwire_requester.state.records import Awarded
from bidwire_shared.protocol.messages import Award, Grant, NewTimeout, Resume, Stop

RESEND_S = 1.0
# So many tasks with the longest values of a sweep still fit one message, beside the largest job.
_SWEEP_GRANTS = 32


def takes_new_timeouts(node: NodeState) -> bool:
    """A node of 0.1 would drop the whole message that has one."""
    return not node.info.version.startswith("0.1.")


def _resumes(job: Job, grants: list[Grant]) -> dict[int, Resume]:
    """A repeated award says the same, since no earlier attempt's save counts once a later one is awarded."""
    resumes = {}
    for grant in grants if job.spec.checkpoint else ():
        task = job.tasks[grant.index]
        if (saved := task.checkpoint) and not saved.removed:
            resumes[grant.index] = Resume(saved.number, saved.save)
        # One that was lost may have started unseen.
        elif any(a.started_at or a.state == "lost" for a in task.attempts if a.number < grant.number):
            resumes[grant.index] = Resume()
    return resumes


class Delivery:
    def __init__(self, cluster: SchedulerState) -> None:
        self._cluster = cluster
        self._awaited: set[NodeState] = set()

    def send_award(self, award: Awarded) -> None:
        cluster = self._cluster
        node, job = cluster.nodes[award.node], cluster.state.jobs[award.job]
        spec = job.spec
        secrets = cluster.secret_values(job.owner, spec.secrets, spec.encrypted_secrets)
        if spec.notify or spec.encrypted_secrets:
            spec = replace(spec, notify="", encrypted_secrets=dict.fromkeys(spec.encrypted_secrets, b""))
        whose = job.owner, cluster.config.distrusts(job.owner), secrets
        self._await(node)
        if spec.nodes > 1:
            (grant,) = award.grants
            members = tuple(member.node for member in job.tasks[grant.index].attempts[-1].members)
            award = replace(award, grants=[replace(grant, members=members)])
        if not spec.matrix:
            spec = spec if spec.count == job.count else replace(spec, count=job.count)
            cluster.send(
                node, Award(award.first_seq, job.id, spec, award.grants, *whose, _resumes(job, award.grants))
            )
            return
        for at in range(0, len(award.grants), _SWEEP_GRANTS):
            some = [replace(g, values=spec.values_of(g.index)) for g in award.grants[at : at + _SWEEP_GRANTS]]
            cluster.send(
                node,
                Award(award.first_seq + at, job.id, spec.without_values(), some, *whose, _resumes(job, some)),
            )

    def send_pending(self, node: NodeState) -> None:
        cluster = self._cluster
        if not node.connected:
            return
        live = cluster.state.live[node.name]
        awards: list[Awarded] = []
        for seq in range(self.settled(node) + 1, cluster.stored(node).last_seq + 1):
            attempt = live[seq]
            if not awards or awards[-1].job != attempt.job or cluster.state.jobs[attempt.job].spec.nodes > 1:
                awards.append(Awarded(attempt.job, node.name, seq, []))
            grant = Grant(attempt.index, attempt.number, attempt.shares, attempt.follow_on, rank=attempt.rank)
            awards[-1].grants.append(replace(grant, volume_ids=attempt.volume_ids))
        for award in awards:
            self.send_award(award)
        stops: dict[float | None, list[int]] = {}
        for attempt in filter(lambda attempt: attempt.stop, live.values()):
            stops.setdefault(attempt.grace_s, []).append(attempt.seq)
        for grace_s, seqs in stops.items():
            cluster.send(node, Stop(seqs, grace_s))
            self._await(node)

    def send_timeouts(self, node: NodeState) -> None:
        """Nothing acknowledges these, so they follow each of the node's heartbeats."""
        jobs, seqs = self._cluster.state.jobs, defaultdict(list)
        for seq, attempt in self._cluster.state.live[node.name].items():
            if jobs[attempt.job].has_new_timeout:
                seqs[jobs[attempt.job].spec.timeout_s].append(seq)
        for timeout_s, those in seqs.items() if takes_new_timeouts(node) else ():
            self._cluster.send(node, NewTimeout(those, timeout_s))

    def settled(self, node: NodeState) -> int:
        """The seq after which every attempt is a running one that the node has yet to apply."""
        live, seq = self._cluster.state.live[node.name], self._cluster.stored(node).last_seq
        while seq > node.applied and seq in live:
            seq -= 1
        return seq

    def _await(self, node: NodeState) -> None:
        if node not in self._awaited:
            self._awaited.add(node)
            self._cluster.clock.after(RESEND_S, partial(self._resend, node))

    def _resend(self, node: NodeState) -> None:
        self._awaited.discard(node)
        if self._cluster.nodes.get(node.name) is node:
            self.send_pending(node)
