"""A batch job whose every task runs on several nodes, which must agree on its result."""

from msgspec.structs import replace

from bidwire_requester.kinds.batch import Batch, Ending, Outcome, cause_of
from bidwire_requester.ranking.ranker import History
from bidwire_requester.state import ranges
from bidwire_requester.state.entities import Attempt, Job, Task, Vote
from bidwire_shared.model.job import JobSpec, Verify
from bidwire_shared.model.units import plural


class Verified(Batch):
    avoids_failed_nodes = False
    may_prefetch = False

    def nodes_needed(self, spec: JobSpec) -> int:
        return _rule(spec).replicas

    def unstarted(self, job: Job) -> int:
        # A task is in `again` also while some of its replicas run.
        return ranges.size(job.unstarted)

    def attempts_owed(self, job: Job, task: Task) -> int:
        return task.vote.owed if task.vote else _rule(job.spec).replicas

    def history(self, task: Task) -> dict[str, History]:
        voters = _voters(task)
        outvoted = {attempt.node for attempt in task.after(task.forgiven) if attempt.rejected}
        return {name: History(rejected=name in outvoted, voted=name in voters) for name in voters | outvoted}

    def may_run(self, task: Task, node: str) -> bool:
        return node not in self.history(task)

    def outcome(self, job: Job, attempt: Attempt, ending: Ending) -> Outcome:
        """A replica that is lost for good, or that did not run to its own end, abstains."""
        task, rule = job.tasks[attempt.index], _rule(job.spec)
        vote, ended = task.vote, replace(attempt, state=ending.state, digest=ending.digest)
        assert vote
        replicas = [ended if other is attempt else other for other in task.after(vote.since)]
        running = any(replica.state == "running" for replica in replicas)
        if attempt.stop == "cancel":
            return Outcome("running" if running else "cancelled", vote)
        is_lost_for_now = ending.state == "lost" and self.may_be_lost(job.spec, task)
        if ending.free or ending.state == "cancelled" or is_lost_for_now:
            vote = replace(vote, owed=vote.owed + 1)
        if running or vote.owed:
            return Outcome("running" if running else "queued", vote)
        accepted, rejected = _count(replicas, rule.agree)
        vote = replace(vote, accepted=accepted.number if accepted else None)
        if accepted and accepted.state == "succeeded":
            return Outcome("succeeded", vote, rejected)
        if vote.failed_rounds >= job.spec.retries:
            return Outcome("failed", vote, rejected)
        return Outcome("queued", Vote(rule.replicas, task.last_number, vote.failed_rounds + 1), rejected)

    def setbacks(self, task: Task, ended: Attempt) -> int:
        return task.vote.failed_rounds if task.vote and task.vote.since == task.last_number else 0

    def why_again(self, task: Task) -> str | None:
        if task.vote and task.vote.since == task.last_number > task.forgiven:
            return "about to run again, since its replicas did not agree on a success"
        return None

    def why_failed(self, job: Job, task: Task) -> str:
        if accepted := task.accepted():
            return cause_of(accepted)
        replicas, rule = _round(task), _rule(job.spec)
        groups, found = _agreeing_groups(replicas), []
        if groups:
            nodes = "; ".join(" and ".join(replica.node for replica in group) for group in groups)
            results = plural(len(groups), "different result" if groups[1:] else "result")
            found.append(f"they gave {results} ({nodes})")
        if silent := [replica for replica in replicas if not any(replica in group for group in groups)]:
            found.append(f"{len(silent)} gave no result ({cause_of(silent[-1])})")
        wanted = f"{rule.agree} of {rule.replicas} replicas must agree, with no tie"
        return f"verification failed: {wanted}, but {', and '.join(found)}"


def _rule(spec: JobSpec) -> Verify:
    assert spec.verify
    return spec.verify


def _round(task: Task) -> list[Attempt]:
    return task.after(task.vote.since) if task.vote else []


def _voters(task: Task) -> set[str]:
    return {replica.node for replica in _round(task) if replica.state in ("running", "succeeded", "failed")}


def _count(replicas: list[Attempt], agree: int) -> tuple[Attempt | None, tuple[int, ...]]:
    """The winner, if there is one, and the numbers of the outvoted."""
    largest, *others = _agreeing_groups(replicas) or [[]]
    if len(largest) < agree or any(len(group) == len(largest) for group in others):
        return None, ()
    # Of equal results, one may still have failed to be published.
    accepted = max(largest, key=lambda replica: replica.state == "succeeded")
    return accepted, tuple(replica.number for group in others for replica in group)


def _agreeing_groups(replicas: list[Attempt]) -> list[list[Attempt]]:
    """The replicas that gave a result, grouped by it, the largest group first."""
    groups: dict[str, list[Attempt]] = {}
    for replica in replicas:
        if replica.digest and replica.state in ("succeeded", "failed"):
            groups.setdefault(replica.digest, []).append(replica)
    return sorted(groups.values(), key=len, reverse=True)
