"""One seed's story of tasks across nodes, which compete with each other and with streams of small tasks.

Even seeds have no fault, and so are held to more.
"""

from collections import Counter

from msgspec.structs import replace

from bidwire_requester.config.settings import User
from bidwire_requester.state import records
from bidwire_shared.model.resources import Resources
from bidwire_shared.protocol import api
from tests.faults import calm, changes, later_starts, promises
from tests.faults.machines import STUBBORN
from tests.faults.scenario import CALM_S, STORM_S, Storm, calm_down, job, node
from tests.faults.sharing import OWNERS
from tests.faults.volumes import Volumes
from tests.faults.world import CONFIG, World

_NEEDS = [Resources(1000), Resources(4000), *(Resources(500, gpu_milli=milli) for milli in (500, 1000, 2000))]
# A member outlives a failed one by its grace at most, and by the time that reports take.
_STOPPING_S = 5.0
# Each attempt waits for a reservation, for the small tasks in its way, and for other tasks across nodes.
_STARVED_S = 240.0


class Promises:
    """Sees each record before the journal applies it."""

    def __init__(self, world):
        self.world, self.state = world, world.journal.committed
        self.seen = Counter()
        self._in_part_since = {}

    def see(self, record):
        self._check_stops()
        if isinstance(record, records.Placed):
            self._placed(record)
        elif isinstance(record, records.Preempted):
            victims = (self.state.live[record.node][seq].job for seq in record.seqs)
            self.seen["victim"] += any(self.state.jobs[each].spec.nodes > 1 for each in victims)
            if record.job in self.state.jobs and self.state.jobs[record.job].spec.nodes > 1:
                self.seen["moves" if record.moves else "preemptor"] += 1
        elif isinstance(record, records.AttemptEnded) and record.whole:
            self.seen[record.whole.state] += 1

    def _placed(self, record):
        if (count := self.state.jobs[record.awards[0].job].spec.nodes) > 1:
            names = {award.node for award in record.awards}
            tasks = {(grant.index, grant.number) for award in record.awards for grant in award.grants}
            assert (len(names), len(record.awards), len(tasks)) == (count, count, 1), f"in part: {record}"
            assert len({self.state.nodes[name].info.pool for name in names}) == 1, f"two pools: {record}"

    def _check_stops(self):
        for member in (each for live in self.state.live.values() for each in live.values()):
            its_job = self.state.jobs[member.job]
            members = its_job.whole(member).members
            is_broken = any(other.stop or other.state not in ("running", "succeeded") for other in members)
            is_broken |= its_job.spec.is_only_rank_0 and members[0].state != "running"
            assert member.stop or not is_broken, f"{member} is left to run in part"

    def check_processes(self):
        """Where nothing fails but tasks, no process runs for long without those of its attempt."""
        exits = {
            promises.run_key(m, kept): kept.exited for m in self.world.machines for kept in m.kept.values()
        }
        since = {}
        for key in [key for key, exited in exits.items() if not exited]:
            members = self.state.jobs[key[0]].attempt(*key[1:3]).members
            there = (m.state == "succeeded" or (*key[:3], m.node) in exits for m in members)
            if not all(there):
                since[key] = self._in_part_since.get(key, self.world.time)
                assert self.world.time - since[key] < _STOPPING_S, f"{key} runs in part"
        self._in_part_since = since

    def check_holds(self):
        """What is kept for a task is all that it needs, and no two keep nodes that the other could use."""
        if not self.world.leader:
            return
        requester = self.world.leader.machine
        view = requester.cluster
        held = Counter(view.reserved.values())
        gangs = [queued for queued in held if queued.job.spec.nodes > 1]
        assert all(held[queued] == queued.job.spec.nodes for queued in gangs), "a part is reserved"
        self.seen["reserved"] += bool(gangs)
        for one, other in ((one, other) for one in gangs for other in gangs if one is not other):
            pools = [{each.info.pool for each in view.reserved_for(queued)} for queued in (one, other)]
            assert pools[0] != pools[1], f"{one.job.id} and {other.job.id} reserve against each other"
        for auction in requester.auctions.running.values():
            planned = sum(len(bidder.plan) for bidder in auction.bidders.values())
            assert planned % auction.queued.job.spec.nodes == 0, "an auction holds a part"


def _random_gang(rng, most_nodes, may_yield):
    seconds, *codes = rng.choice([(1, 0), (6, 0), ("1/3", 0), ("9/1/9", "0/3/0", 0), (1, "2/0")])
    spec = job(
        seconds,
        *codes,
        nodes=rng.randint(2, most_nodes),
        count=rng.choice([1, 1, 3]),
        resources=rng.choice(_NEEDS),
        retries=rng.choice([0, 1]),
        on_lost=rng.choice(["retry", "retry", "fail"]),
        priority=rng.choice([0, 0, 1]),
        preemptible=rng.random() < 0.5 and may_yield,
        outputs=rng.choice([(), ("out",)]),
        stop_signal=rng.choice(["TERM", STUBBORN]),
        kill_grace_s=rng.choice([0.5, 2.0]),
    )
    return rng.choice(
        [
            *[spec] * 3,
            replace(spec, max_running=1),
            replace(spec, timeout_s=2.0),
            replace(spec, command=(f"2/{calm.FOREVER}", "0"), only_rank_0=True),
        ]
    )


def _small_tasks(rng, count):
    """Their lengths differ, so that no node comes free by itself."""
    return job(
        rng.choice(["2.3,3.1,4.7", "5.9,7.3"]),
        count=count,
        resources=rng.choice([Resources(1000), Resources(1000, gpu_milli=1000), Resources(4000)]),
        preemptible=rng.random() < 0.5,
        timeout_s=rng.choice([None, 8.0]),
        placement=rng.choice(["auto", "spread"]),
    )


def run_seed(seed):
    has_faults, is_endless = seed % 2, seed % 3 == 0
    users = {"ada": User(weight=2)} if seed % 5 == 0 else {}
    world = World(seed, replace(CONFIG, reserve_after_s=2.0, min_runtime_s=seed % 7 // 3, users=users))
    rng, kept = world.rng, Promises(world)
    changed, later = changes.Promises(world), later_starts.Promises(world)
    world.journal.committed.watchers += kept, changed, later
    world.on_answer = changed.answered
    world.start_requester()
    near, far = "abcd"[: rng.randint(2, 4)], "yz"[: rng.randint(0, 2)]
    infos = [node(name, 4, 2, pool="far" if name in far else "near") for name in near + far]
    volumes = Volumes(seed)
    infos = [volumes.for_node(info) for info in infos]
    for info in infos:
        machine = world.add_machine(info)
        machine.preparing_s, machine.publishing_s = rng.choice([0, 0, 1]), rng.choice([0, 0, 1.5])
    # They save nothing, so one that yields to an endless stream might never end.
    gangs = {f"gang{n}": _random_gang(rng, len(near), not is_endless) for n in range(rng.randint(2, 4))}
    streams = {f"small{n}": _small_tasks(rng, 10**6 if is_endless else 6) for n in range(rng.randint(1, 2))}
    for job_id, spec in (streams | gangs).items():
        at = rng.uniform(0.1, 2 if job_id in streams else STORM_S / 2)
        world.after(
            at,
            world.call,
            api.Submit([api.NewJob(job_id, volumes.for_job(spec))]),
            job_id,
            rng.choice(OWNERS),
        )
    if has_faults:
        _plan_faults(world, with_changes=not is_endless and seed % 4 == 1)

    def watch(seconds, until=lambda: False):
        for _ in range(int(seconds * 2)):
            if world.run(0.5) or until():
                return True
            kept.check_holds()
            if not has_faults:
                kept.check_processes()
        return False

    watch(STORM_S)
    world.on_record = lambda record: None
    if has_faults:
        calm_down(world, infos, changed)
    assert world.run(CALM_S, lambda: world.answers.keys() >= {*streams, *gangs})
    jobs = world.journal.committed.jobs
    if is_endless:
        have_ended = watch(_STARVED_S, lambda: all(jobs[each].ended_at for each in gangs))
        assert have_ended, f"starved: {calm.reasons(world)}"
        for job_id in streams:
            world.call(api.Cancel(job_id))
    if not has_faults:
        assert watch(CALM_S, lambda: promises.is_at_rest(world)), f"deadlocked: {calm.reasons(world)}"
    calm.see_it_through(world, CALM_S, later)
    world.run(4)
    calm.see_it_through(world, CALM_S, later)
    world.run(1.1)
    promises.check_all_free(world)
    promises.check_results(world)
    promises.check_no_owner_holds(world)
    return kept


def _plan_faults(world, with_changes):
    """Some come at random, and some just as members are awarded, stopped or told to start."""
    rng, storm = world.rng, Storm(world, gentle=False)
    storm.faults += [storm.lose_node] * 2
    world.loss, world.repeats, world.delays = (rng.choice([0, 0.02, 0.1]) for _ in range(3))
    for machine in world.machines:
        machine.frailty = rng.choice([0, 0, 0.005])
    story = changes.Story(world, storm) if with_changes else None
    for _ in range(rng.randint(1, 4)):
        world.after(rng.uniform(0, STORM_S), storm.strike)
        if story:
            world.after(rng.uniform(0, STORM_S), rng.choice(story.acts))

    def aim(record):
        is_gang = isinstance(record, records.Placed) and record.awards[-1].grants[0].rank
        is_stop = isinstance(record, records.Preempted) or getattr(record, "stops_members", False)
        if (is_gang or is_stop) and world.time < STORM_S - 1 and rng.random() < 0.3:
            world.after(rng.choice([0.0001, 0.002, 0.2]), storm.strike)

    world.on_record = aim
