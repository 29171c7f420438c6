"""Drives the simulated cluster as a client would, for tests of single decisions."""

import itertools

from msgspec.structs import replace

from bidwire_requester.api import views
from bidwire_shared.protocol import api
from tests.faults.world import CONFIG, World

_ids = itertools.count()


def cluster(*infos, **config):
    world = World(config=replace(CONFIG, **config))
    world.start_requester()
    for info in infos:
        world.add_machine(info)
    world.run(0.1)
    return world


def call(world, command):
    token = world.call(command)
    assert world.run(10, lambda: token in world.answers)
    return world.answers[token]


def submit(world, spec, wait=0.05):
    [receipt] = call(world, api.Submit([api.NewJob(f"j{next(_ids)}", spec)]))
    world.run(wait)
    return world.journal.committed.jobs[receipt.id]


def finish(world, *jobs):
    assert world.run(600, lambda: all(job.ended_at for job in jobs))


def nodes_of(job, index=0):
    return [attempt.node for attempt in job.tasks[index].attempts]


def why(world, job):
    view = world.leader.machine.cluster
    return world.leader.machine.explainer.explanation(view.state.jobs[job.id], None, [])


def status(world, job):
    view = world.leader.machine.cluster
    job = view.state.jobs[job.id]
    return views.job_status(
        world.leader.machine.cluster,
        job,
        True,
        world.leader.machine.explainer.reason(job),
        [(0, job.count)],
        1000,
    )


def homes(job):
    """The node of each running task, by its index."""
    return {index: attempt.node for index, task in sorted(job.tasks.items()) for attempt in task.running()}


def restart_requester(world):
    world.leader.alive = False
    world.start_requester()
    world.run(0.1)
