"""A job whose every task runs on several nodes at once. Its members start together, and end together."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from bidwire_requester.kinds.batch import Batch, Ending, Outcome
from bidwire_requester.kinds.service import Service
from bidwire_requester.state.entities import Attempt, Job, WholeEnding
from bidwire_shared.model.job import JobSpec
from bidwire_shared.wire import clip


class Gang(Batch):
    may_prefetch = False

    def nodes_needed(self, spec: JobSpec) -> int:
        return spec.nodes

    def nodes_found(self, spec: JobSpec, pools: Iterable[str]) -> int:
        """They are all in one pool."""
        counts: Counter[str] = Counter()
        for pool in pools:
            counts[pool] += 1
            if counts[pool] == spec.nodes:
                break
        return max(counts.values(), default=0)

    def outcome(self, job: Job, attempt: Attempt, ending: Ending) -> Outcome:
        """For a member. The task is queued again only once all have ended, so no two attempts overlap."""
        others = [member for member in job.whole(attempt).members if member is not attempt]
        if any(member.state == "running" for member in others):
            is_enough = self.restarts or (job.spec.is_only_rank_0 and not attempt.rank)
            return Outcome("running", stops_members=ending.state != "succeeded" or is_enough)
        ended = replace(
            attempt, state=ending.state, exit_code=ending.exit_code, error=ending.error, free=ending.free
        )
        others.insert(attempt.rank, ended)
        whole = _ending_of(job.spec, others)
        return super().outcome(job, attempt, Ending(whole.state, free=whole.free))._replace(whole=whole)


class GangService(Gang, Service):
    """All members start again when any of them ends."""


def _ending_of(spec: JobSpec, members: list[Attempt]) -> WholeEnding:
    """A member fails when another goes away, so its failure counts only if nothing else explains it."""
    if all(member.state == "succeeded" for member in members[: 1 if spec.is_only_rank_0 else None]):
        return WholeEnding("succeeded", 0)
    stops, exit_code = {member.stop for member in members}, members[0].exit_code
    if "cancel" in stops:
        return WholeEnding("cancelled", exit_code)
    if "preempt" in stops:
        return WholeEnding("preempted", exit_code)
    if "evict" in stops:
        return WholeEnding("cancelled", exit_code, "evicted by a drain")
    # The others see a node die long before it counts as lost. All that end after the first have a stop.
    lost = [member for member in members if member.state == "lost"]
    causes = lost or [member for member in members if member.state != "succeeded" and not member.stop]
    if not causes:
        return WholeEnding("succeeded", 0)  # A service's member has come to its end.
    first = min(causes, key=lambda member: bool(member.stop))
    what = first.error or f"exit code {first.exit_code}"
    return WholeEnding(
        first.state, first.exit_code, clip(f"rank {first.rank} on {first.node}: {what}"), first.free
    )
