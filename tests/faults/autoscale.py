"""Seeded stories of a pool that scales under faults: python -m tests.faults.autoscale --seeds 5000."""

import argparse
import sys
import traceback

from bidwire_requester.autoscale.usage import usage
from bidwire_requester.provider_calls import Launch, Terminate
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults import promises
from tests.faults.autoscale_world import CloudWorld, pool
from tests.faults.scenario import Storm, job, node

STORM_S = 40.0
CALM_S = 2000.0


def run_seed(seed):
    if seed % 2:
        return _crash_in_a_launch(seed)
    return _lost_and_back(seed) if seed % 10 == 0 else _storm(seed)


def _lost_and_back(seed):
    """A node comes back with work that the books have long given to another, and so looks idle in them."""
    world = CloudWorld(pool(min=1, max=2, max_idle_s=1, max_disconnected_s=60), seed)
    rng = world.rng
    world.upload_s = rng.choice([0, 5])
    world.start_requester()
    world.submit("work", job(rng.choice([8, 12, 30]), count=2))
    assert world.run(10, lambda: world.machines and len(world.machines[0].running) == 2)
    world.cut_off.add(world.machines[0])
    world.run(rng.uniform(5, 14))
    world.heal()
    _settle(world, ["work"])
    return world


def _crash_in_a_launch(seed):
    """The cloud is sound, so exactly the nodes that the work needs are launched, wherever the leader dies."""
    world = CloudWorld(pool(max=6), seed)
    rng, needed = world.rng, world.rng.randint(1, 4)
    faults = Storm(world, gentle=False)
    strike = rng.choice([faults.crash_requester, faults.usurp])
    # Even a provider that would launch again when asked again is spared that, if its listings are true.
    world.idempotent = strike == faults.usurp or rng.random() < 0.5
    if world.idempotent:
        world.lag_s, world.call_s = rng.choice([0, 3]), rng.choice([0.05, 1.5])
    else:
        world.call_s = 0.001
    world.start_requester()
    world.submit("work", job(30, count=2 * needed))
    view = world.leader.machine.cluster
    assert world.run(10, lambda: view.state.fleet.instances), "nothing was launched"
    # From before the plan is committed to after the nodes have joined.
    world.after(rng.choice([0, 0.0004, 0.001, rng.uniform(0, 2)]), strike)
    if rng.random() < 0.3:
        world.after(rng.uniform(0, 12), strike)
    _settle(world, ["work"])
    assert len(world.boxes) == needed, f"{needed} were needed, and these launched: {world.boxes}"
    assert all(len(task.attempts) == 1 for task in world.journal.committed.jobs["work"].tasks.values())
    _check_usage(world, each_s=2 * world.call_s)
    return world


def _storm(seed):
    sizes = {"min": seed // 2 % 2, "max": 1 + seed // 4 % 4, "max_idle_s": (0, 1, 4)[seed // 16 % 3]}
    world = CloudWorld(pool(**sizes), seed)
    rng = world.rng
    world.failures, world.lies, world.duds = (rng.choice([0, 0, 0.3]) for _ in range(3))
    world.loss, world.repeats, world.delays = (rng.choice([0, 0.02, 0.1]) for _ in range(3))
    world.lag_s, world.fill_s, world.upload_s = (rng.choice([0, 3]) for _ in range(3))
    world.start_requester()
    fixed = world.add_machine(node("fixed", 1, pool="auto")) if rng.random() < 0.3 else None
    jobs = [f"job{number}" for number in range(rng.randint(2, 6))]
    for job_id in jobs:
        seconds, count = rng.choice([(0.002, 9), (0.5, 3), (5, 5), (14, 3)])
        spec = job(seconds, count=count, resources=Resources(rng.choice([1000, 2000])))
        world.after(rng.uniform(0, STORM_S), world.submit, job_id, spec)
    faults = Storm(world, gentle=False)

    def reclaim():
        if world.live():
            world.end(rng.choice(world.live()))

    def strike():
        choices = [faults.crash_requester, faults.usurp, faults.stop_nats, reclaim]
        if any(machine.on for machine in world.machines):
            choices += [faults.partition, faults.partition, faults.pause, faults.restart_agent]
        if world.time < STORM_S:
            rng.choice(choices)()
        promises.check_explained(world)

    def aim(call):
        if isinstance(call, Launch | Terminate) and rng.random() < 0.15:
            world.after(rng.uniform(0, 0.1), strike)

    world.on_call = aim
    for _ in range(rng.randint(2, 8)):
        world.after(rng.uniform(0, STORM_S), strike)
    world.run(STORM_S)
    world.heal()
    _settle(world, jobs)
    assert not fixed or not world.journal.committed.nodes["fixed"].draining, (
        "a node of the user's was touched"
    )
    assert len(world.boxes) <= 40, "launches went on and on"
    return world


def _settle(world, jobs):
    """Everything finishes, the pool shrinks to its minimum, and the books agree with the cloud."""
    state, least = world.journal.committed, world.config.pools["auto"].min

    def at_rest():
        kept = {node for node, instance in state.fleet.instances.items() if not instance.terminated}
        done = state.ended.keys() >= set(jobs) and len(kept) == least
        return done and {box.node for box in world.live()} == world.admitted == kept <= state.nodes.keys()

    # Twice, since a call that was given up on may still land.
    for _ in range(2):
        world.run(14)
        assert any(world.run(1) or at_rest() for _ in range(int(CALM_S))), (
            f"leaked or stuck: {world.live()}, {world.admitted}, {world.view()}"
        )
    assert state.snapshot() == world.journal.replay().snapshot()


def _check_usage(world, each_s):
    [row] = usage(world.journal.committed.fleet, api.GetUsage(), world.now.wall)
    real_s = sum(box.ended_at - box.started_at for box in world.boxes)
    assert abs(row.node_hours * 3600 - real_s) <= (each_s + 0.01) * len(world.boxes), (row, real_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    failed = 0
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            run_seed(seed)
        except Exception:
            failed += 1
            print(f"seed {seed} fails:\n{traceback.format_exc(-2)[:2000]}")
    print(f"{failed} of {arguments.seeds} seeds failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
