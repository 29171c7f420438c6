"""One seed's story of several owners on a full cluster: fair order, preemption and moves.

Even seeds have no fault, and so are held to more.
"""

from collections import Counter

from msgspec.structs import replace

from bidwire_requester.config.settings import User
from bidwire_requester.state import records
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults import changes, promises
from tests.faults.calm import FOREVER
from tests.faults.machines import STUBBORN
from tests.faults.scenario import CALM_S, Storm, calm_down, job, node
from tests.faults.volumes import Volumes
from tests.faults.world import CONFIG, World

OWNERS = ("ada", "bob", "eve")
_ARRIVALS_S, _SETTLING_S = 10.0, 40.0
_NEEDS = [
    *(Resources(500, gpu_milli=milli) for milli in (300, 600, 1000, 1000, 1000, 2000, 4000)),
    *(Resources(cpu_milli) for cpu_milli in (1000, 3000)),
]


class Promises:
    """Follows the records as the leader makes them."""

    def __init__(self, world):
        self.world = world
        self.preemptions = []
        # The jobs and nodes for which something was stopped, until they get their award there.
        self.owed = Counter()

    def follow(self, record):
        if isinstance(record, records.Preempted):
            self.preemptions.append((self.world.time, record))
            self.owed[record.job, record.node] += 1
        elif isinstance(record, records.Placed):
            for award in record.awards:
                self.owed[award.job, award.node] -= len(award.grants)
            self.owed = +self.owed

    def check_consent_and_limits(self):
        state, firm = self.world.journal.committed, Counter()
        for each in state.jobs.values():
            for attempt in (attempt for task in each.tasks.values() for attempt in task.attempts):
                was_stopped = attempt.state == "preempted" or attempt.yields_to is not None
                assert each.spec.is_preemptible or not was_stopped, f"{attempt} did not consent"
            if not each.spec.is_preemptible:
                firm[each.owner] += each.counts["running"] * each.spec.resources.gpu_milli
        for owner, milli in firm.items() if not self.world.adopted else ():
            assert milli <= (self.world.config.user(owner).gpu_milli or milli), f"{owner} is over the limit"


def _random_job(rng, is_endless):
    is_preemptible = rng.random() < 0.8
    return job(
        FOREVER if is_endless else rng.choice([1, 5, 12]),
        count=rng.choice([1, 1, 3, 6]),
        resources=rng.choice(_NEEDS),
        priority=rng.choice([0, 0, 0, 1, 100]),
        preemptible=is_preemptible,
        outputs=rng.choice([(), (), ("out",)]),
        placement=rng.choice(["auto", "spread"]),
        stop_signal=rng.choice(["TERM", STUBBORN]),
        kill_grace_s=rng.choice([0.5, 2.0]),
    )


def run_seed(seed):
    has_faults, is_endless = seed % 2, seed % 4 == 0
    users = {"ada": User(weight=2), "eve": User(gpu_milli=4000)} if seed % 3 == 0 else {}
    world = World(seed, replace(CONFIG, reserve_after_s=2.0, min_runtime_s=seed % 5 // 2, users=users))
    rng, kept = world.rng, Promises(world)
    world.on_record = kept.follow
    world.start_requester()
    volumes = Volumes(seed)
    infos = [volumes.for_node(node(name, 6, 4)) for name in "abc"[: rng.randint(2, 3)]]
    for info in infos:
        world.add_machine(info).publishing_s = rng.choice([0, 1.5])
    for number in range(rng.randint(4, 9)):
        submit = api.Submit([api.NewJob(f"job{number}", volumes.for_job(_random_job(rng, is_endless)))])
        world.after(rng.uniform(0.1, _ARRIVALS_S), world.call, submit, f"submit{number}", rng.choice(OWNERS))
    if has_faults:
        _plan_faults(world, kept)
    for _ in range(int(_ARRIVALS_S + 2)):
        world.run(1)
        kept.check_consent_and_limits()
    world.on_record = kept.follow
    if has_faults:
        calm_down(world, infos, changes.Promises(world))
    if is_endless:
        _check_no_loop(world, kept)
    jobs = world.journal.committed.jobs
    assert world.run(CALM_S, lambda: promises.is_at_rest(world)), f"not every job ends: {jobs}"
    kept.check_consent_and_limits()
    assert has_faults or not kept.owed, f"tasks were stopped for jobs that did not start there: {kept.owed}"
    world.run(4)
    promises.check_all_free(world)
    promises.check_no_owner_holds(world)
    return kept


def _plan_faults(world, kept):
    """Some come at random, and some just as a task is preempted."""
    rng, storm = world.rng, Storm(world, gentle=False)
    storm.faults.remove(storm.replace_machine)
    world.loss, world.repeats, world.delays = (rng.choice([0, 0.02, 0.1]) for _ in range(3))
    for _ in range(rng.randint(1, 3)):
        world.after(rng.uniform(0, _ARRIVALS_S), storm.strike)

    def aim(record):
        kept.follow(record)
        if isinstance(record, records.Preempted) and world.time < _ARRIVALS_S and rng.random() < 0.3:
            world.after(rng.choice([0.0001, 0.01, 0.5]), storm.strike)

    world.on_record = aim


def _check_no_loop(world, kept):
    """With no job coming or ending, the owners must stop taking room from each other."""
    world.run(_SETTLING_S)
    before = len(kept.preemptions)
    world.run(15)
    assert len(kept.preemptions) == before, f"preemption goes on: {kept.preemptions[before:]}"
    assert not kept.owed, f"tasks were stopped for jobs that did not start there: {kept.owed}"
    for owner in OWNERS:
        world.call(api.CancelAll(owner))
    world.acknowledged.clear()
    world.run(1)
    kept.owed.clear()
