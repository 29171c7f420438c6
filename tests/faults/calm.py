"""After the faults: demands progress of every job, and cancels only those that can never end."""

from bidwire_requester.kinds import kind_of
from bidwire_shared.protocol import api
from tests.faults import changes, promises

FOREVER = 1e6


def see_it_through(world, seconds, later_starts):
    since, deadline = world.now.wall, world.time + seconds
    while not world.run(1, lambda: promises.is_at_rest(world)):
        jobs = world.journal.committed.jobs
        assert world.time < deadline, f"still not done after {seconds} s of calm: {reasons(world)}"
        changes.let_all_match(world)
        for job in list(jobs.values()):
            if job.ended_at is None:
                later_starts.demand_progress(job)
            if job.ended_at is None and _never_ends(world, job, since):
                promises.check_explained(world)
                world.call(api.Cancel(job.id))


def reasons(world):
    jobs, explainer = world.leader.machine.cluster.state.jobs.values(), world.leader.machine.explainer
    return [(job.id, job.counts, explainer.reason(job), job.spec) for job in jobs if job.ended_at is None]


def _never_ends(world, job, since):
    state = world.journal.committed
    if job.awaits:
        failed = {other for other in job.awaits if state.jobs[other].ended_at is not None}
        assert failed <= set(job.spec.after), f"{job.id} still waits for {failed} to end"
        return bool(failed)
    if job.not_before is not None:
        return False
    view = world.leader.machine.cluster
    nodes = [node_state.name for node_state in view.node_index.suitable(view.request(job.spec))]
    if job.spec.verify:
        stuck = [
            index
            for index in job.again
            if not any(kind_of(job.spec).may_run(job.tasks[index], node) for node in nodes)
        ]
        return not job.counts["running"] and len(stuck) == job.counts["queued"]
    if not job.spec.keeps_running or job.unstarted:
        return False
    tasks = [task for task in job.tasks.values() if task.state in ("queued", "running")]
    served = job.spec.type == "service" or {task.node for task in job.tasks.values()} >= set(nodes)
    return served and all(_is_kept_running(task, since) for task in tasks)


def _is_kept_running(task, since):
    return task.state == "running" or task.queued_at > since
