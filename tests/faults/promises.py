"""What must hold after every step, and once the faults have ended."""

import math
from collections import Counter

from bidwire_node.agent.attempt_table import TAKING_ROOM
from bidwire_requester.attempts.evidence import MAX_FREE_RERUNS
from bidwire_requester.kinds.batch import MAX_LOSSES
from bidwire_requester.planning.pools import full_pools
from bidwire_requester.queue.waiting import PREFETCH_S
from bidwire_requester.state import ranges, records
from bidwire_shared.model.node_info import offered_room
from bidwire_shared.model.resources import Resources, fits, whole_room
from bidwire_shared.protocol.transfer import Result, location


def check_acknowledged(world):
    missing = (
        world.acknowledged - world.journal.committed.jobs.keys() - world.journal.committed.forgotten.keys()
    )
    assert not missing, f"acknowledged jobs are not in the journal: {missing}"


def _committed_attempt(world, job, index, number, node):
    """Across nodes, it is that node's member."""
    job = world.journal.committed.jobs.get(job)
    attempt = job and job.attempt(index, number)
    return attempt and next((member for member in attempt.members if member.node == node), attempt)


def check_spawn(world, machine, launch, code):
    key = (launch.job, launch.grant.index, launch.grant.number, machine.info.name)
    attempt = _committed_attempt(world, *key)
    assert attempt, f"{key} started, and the journal has no such attempt"
    assert (attempt.node, attempt.seq) == (machine.info.name, launch.seq), f"{key} started in another's place"
    for member in world.journal.committed.jobs[launch.job].whole(attempt).members:
        theirs = [it.prepared.get(member.seq) for it in world.machines if it.info.name == member.node]
        assert launch.peers in theirs, (
            f"{key} started before rank {member.rank} was ready, or with other peers"
        )
    assert attempt.volume_ids == launch.grant.volume_ids, f"{key} has other volumes than the journal says"
    assert key not in world.runs, f"{key} started twice"
    world.runs[key] = code
    jobs = world.journal.committed.jobs
    job = jobs[launch.job]
    assert all(jobs[other].state == "succeeded" for other in job.after), f"{key} started before {job.after}"
    if job.spec.matrix:
        assert launch.spec.command[0] == job.spec.matrix["s"][launch.grant.index], (
            f"{key} got another's value"
        )


def check_capacity(machine):
    room = whole_room(machine.info.hardware)
    for kept in machine.running:
        room = room.take(Resources(kept.identity.cpu_milli, kept.identity.memory_bytes), kept.identity.shares)
    assert min(room.cpu_milli, room.memory_bytes, *room.gpu_milli) >= 0, (
        f"{machine.info.name} is over: {room}"
    )


def check_resources(world):
    """What the journal counts for a running attempt is what its process was given."""
    state = world.journal.committed
    for machine in world.machines:
        for kept in machine.running:
            if (attempt := _committed_attempt(world, *run_key(machine, kept))) and attempt.state == "running":
                need = state.jobs[attempt.job].spec.resources
                given = (kept.identity.cpu_milli, kept.identity.memory_bytes)
                assert given == (need.cpu_milli, need.memory_bytes), f"{attempt} runs with other resources"


def run_key(machine, kept):
    return kept.identity.job, kept.identity.index, kept.identity.number, machine.info.name


def check_kill(world, machine, kept):
    attempt = _committed_attempt(world, *run_key(machine, kept))
    assert attempt.stop or attempt.state == "lost", f"{attempt} was killed for no reason in the journal"


def check_journal(world):
    for job in world.journal.committed.jobs.values():
        if job.revision == world.checked.get(job.id):
            continue
        world.checked[job.id] = job.revision
        world.most_retries[job.id] = max(world.most_retries.get(job.id, 0), job.spec.retries)
        states = Counter(task.state for task in job.tasks.values())
        states.update(queued=ranges.size(job.unstarted), cancelled=ranges.size(job.dropped))
        states.update(failed=ranges.size(job.expired))
        assert +states == +Counter(job.counts)
        indices = ranges.merged(ranges.of(job.tasks) + job.unstarted + job.dropped + job.expired)
        assert indices == [(0, job.count)]
        assert job.count == job.spec.count or job.spec.type != "batch"
        waiting = {
            i for i, task in job.tasks.items() if task.state == "queued" or (task.vote and task.vote.owed)
        }
        assert job.again == {index for index in waiting if job.tasks[index].state != "failed"}
        attempts = (
            part for task in job.tasks.values() for attempt in task.attempts for part in attempt.parts
        )
        assert job.unfetched == sum(map(job.is_unfetched, attempts))
        for index, task in job.tasks.items():
            _check_task(world, job, index, task)
        if job.spec.on_every_node:
            nodes = [task.node for task in job.tasks.values() if task.node]
            assert len(set(nodes)) == len(nodes), f"two tasks of {job.id} on one node: {nodes}"


def _check_task(world, job, index, task):
    running = [attempt for attempt in task.attempts if attempt.state == "running"]
    assert (task.state == "running") == bool(running), task
    assert all(attempt.node == task.node for attempt in task.after(task.forgiven) if task.node), task
    assert task.state != "succeeded" or task.accepted().state == "succeeded", task
    if (accepted := task.accepted()) and accepted.state != "lost" and not accepted.members:
        key = (job.id, index, accepted.number)
        assert accepted.exit_code == world.runs.get((*key, accepted.node)), f"not the real result: {task}"
        staged = job.spec.verify or job.spec.outputs
        assert accepted.result == (location("cluster", Result(*key)) if staged else None)
    for attempt in (each for each in task.attempts[-1:] if each.members):
        _check_members(world, job, attempt)
    retries = world.most_retries[job.id]
    if job.spec.verify:
        _check_vote(job.spec, retries, task)
        return
    earlier = task.attempts[:-1]
    assert not any(attempt.state == "running" for attempt in earlier), task
    if job.spec.keeps_running:
        assert task.state != "succeeded", task
        return
    assert not any(attempt.state == "succeeded" for attempt in earlier), task
    causes = Counter("free" if a.free else a.state for a in earlier if a.number > task.forgiven)
    assert causes["free"] <= MAX_FREE_RERUNS, f"too many free reruns: {task}"
    assert causes["failed"] <= retries, f"more runs than its retries: {task}"
    since = max([task.forgiven, *(attempt.number for attempt in task.attempts if attempt.advanced)])
    losses = sum(attempt.state == "lost" and attempt.number > since for attempt in earlier)
    assert losses <= (MAX_LOSSES if job.spec.on_lost == "retry" else 0), f"lost too often: {task}"


def _check_members(world, job, attempt):
    assert (attempt.state == "running") == any(m.state == "running" for m in attempt.members), attempt
    if attempt.state == "succeeded" and not job.spec.keeps_running:
        for member in attempt.members[: 1 if job.spec.is_only_rank_0 else None]:
            key = job.id, attempt.index, attempt.number
            assert world.runs.get((*key, member.node)) == 0, f"succeeded in part: {attempt}"
            published = location("cluster", Result(*key, rank=member.rank))
            assert member.result == (published if job.spec.outputs else None)


def _check_vote(spec, retries, task):
    """A lying node's digest has its name after the exit code."""
    voters = [a for a in task.after(task.vote.since) if a.state in ("running", "succeeded", "failed")]
    assert len({voter.node for voter in voters}) == len(voters), f"a node votes twice: {task}"
    assert sum(not voter.free for voter in voters) + task.vote.owed <= spec.verify.replicas, (
        f"too many replicas: {task}"
    )
    assert task.vote.failed_rounds <= retries, f"more rounds than its retries: {task}"
    if accepted := task.accepted():
        assert accepted.digest.isdigit(), f"a lie was accepted: {task}"
        assert sum(voter.digest == accepted.digest for voter in voters) >= spec.verify.agree, task
    outvoted = set()
    for attempt in task.after(task.forgiven):
        assert attempt.node not in outvoted, f"an outvoted node ran it again: {task}"
        outvoted.update([attempt.node] if attempt.rejected else [])


def check_limits(world, view, written):
    """Only an adopted attempt, which was running all along, may take a job past its limits."""
    world.adopted |= any(isinstance(record, records.AttemptAdopted) for record in written)
    awarded = {record.awards[0].job for record in written if isinstance(record, records.Placed)}
    awarded -= {record.job for record in written if isinstance(record, records.Updated)}
    for queued in filter(None, map(view.queue.jobs.get, () if world.adopted else awarded)):
        spec = queued.job.spec
        assert queued.job.counts["running"] <= (spec.max_running or math.inf), (
            f"{queued.job.id} is past max_running"
        )
        assert queued.active <= (spec.max_running or math.inf) * spec.nodes, (
            f"{queued.job.id} is past max_running"
        )
        for pool, tasks in queued.by_pool.items() if spec.pools else ():
            assert spec.pools[pool].max is None or tasks <= spec.pools[pool].max, f"too many in pool {pool}"


def check_books(requester, thoroughly):
    """The requester's derived counts equal what its state and its open auctions imply."""
    view = requester.cluster
    for name, node_state in view.nodes.items():
        counted = sum(lane.slots + len(lane.behind) for lane in node_state.prefetch_queues.values())
        assert counted + len(node_state.publishing) == len(view.state.live[name])
    if not thoroughly:
        return
    placed, planned = Counter(), Counter()
    auctions = [auction for auction in requester.auctions.running.values() if not auction.closed]
    auctions = dict.fromkeys(
        [*auctions, *(hold.auction for hold in requester._scheduler.preemptions.all_holds())]
    )
    for auction in auctions:
        planned[auction.queued] += auction.tasks if auction.index is None else 0
        for node_state, bidder in auction.bidders.items():
            placed[auction.queued, node_state] += len(bidder.plan)
    for name, node_state in view.nodes.items():
        assert node_state.room == node_state.counted_room()
        for seq, attempt in view.state.live[name].items():
            need = view.state.jobs[attempt.job].spec.resources
            assert node_state.claims.get(seq, [need])[0] == need, f"{attempt} is counted with other resources"
            if need.volumes and seq in node_state.claims:
                counted = tuple(node_state.info.volume_ids[at] for at in node_state.claims[seq][2])
                assert counted == attempt.volume_ids, f"{attempt} is counted on other volumes"
        assert (
            node_state not in view.node_index.offered
            or view.node_index.offered[node_state][0].room == node_state.room
        )
        placed.update(
            (view.queue.jobs[attempt.job], node_state) for attempt in view.state.live[name].values()
        )
    assert view.queue.jobs.keys() == view.state.jobs.keys() - view.state.ended.keys()
    for queued in view.queue.jobs.values():
        assert queued.planned == planned[queued]
        spec = queued.job.spec
        assert (queued.request.need, queued.sort_key[0]) == (spec.resources, -spec.priority)
        assert queued.due.keys() <= queued.job.again
        arriving = queued in view.queue.arriving
        assert not arriving or requester.wake_at() <= view.clock.mono + PREFETCH_S
        # A job with nothing against it never waits beside a node that could take it.
        if (
            queued.unplanned
            and queued.wanted
            and queued.shape.allowed
            and not (queued.declines or arriving)
            and requester.wake_at() > view.clock.mono
        ):
            terms, full = queued.request, full_pools(queued)
            offered = (
                node_state
                for node_state in view.node_index.suitable(terms)
                if node_state in view.node_index.offered
            )
            allowed = (
                node_state
                for node_state in offered
                if node_state not in view.reserved and node_state.info.pool not in full
            )
            suspended = {node_state for scope in view.suspensions.scopes() for node_state in scope.suspended}
            allowed = (node_state for node_state in allowed if node_state not in suspended)
            idle = [
                node_state.name
                for node_state in allowed
                if fits(node_state.info.hardware, node_state.room, terms.need)
            ]
            in_one_pool = max(Counter(view.nodes[name].info.pool for name in idle).values(), default=0)
            assert in_one_pool < spec.nodes, f"{queued.job.id} waits though {idle} have room"
        assert queued.placed == {
            node_state: n for (owner, node_state), n in placed.items() if owner is queued and n
        }
        pools = Counter(node_state.info.pool for node_state, n in queued.placed.items() for _ in range(n))
        assert (queued.by_pool, queued.active) == (pools, pools.total())
        assert queued.in_line or arriving or not queued.wanted, f"{queued.job.id} is not in the queue"


def check_room(node):
    room = offered_room(node.info)
    for held in node.table.attempts.values():
        if held.phase in TAKING_ROOM:
            room = room.take(held.need, held.shares, held.picks)
    assert node.table.room == room


def check_explained(world):
    if world.leader:
        view = world.leader.machine.cluster
        for job in view.state.jobs.values():
            summary = world.leader.machine.explainer.explanation(job, None, []).summary
            assert not job.counts["queued"] or len(summary.split()) >= 4, summary


def is_at_rest(world):
    state = world.journal.committed
    return len(state.ended) == len(state.jobs) and not any(
        machine.kept or machine.agent.machine.table.attempts for machine in world.machines if machine.on
    )


def check_results(world):
    """Whatever a node published, also for an attempt that was given up, is known and can be fetched."""
    jobs = world.journal.committed.jobs
    world.checkpoints.check_kept()
    for result in [each for each in world.store.files.keys() - world.store.fetched if not each.save]:
        assert result.job in jobs, f"the job of {result} was forgotten"
        part = jobs[result.job].part(result.index, result.number, result.rank)
        assert part.result, f"{result} cannot be fetched"


def check_no_owner_holds(world):
    view = world.leader.machine.cluster
    assert not (view.preemptible or view.leaving or view.fillers)
    assert not any(any(owner.held) or owner.firm_gpu_milli for owner in view.queue.shares.owners.values())


def check_all_free(world):
    view = world.leader.machine.cluster
    assert view.state.snapshot() == world.journal.replay().snapshot() == world.journal.committed.snapshot()
    assert view.state.ended_tasks == sum(len(job.tasks) for job in view.state.ended.values())
    assert not view.reserved
    for node_state in view.nodes.values():
        assert node_state.room == offered_room(node_state.info)
    for machine in world.machines:
        if machine.on:
            assert not machine.files, f"{machine.info.name} has not emptied its volumes"
            assert machine.agent.machine.table.room == offered_room(machine.info)
            assert view.nodes[machine.info.name] in view.node_index.offered, (
                f"{machine.info.name} is not on offer"
            )
