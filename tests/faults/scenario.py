"""One seed's story: random jobs under random faults, then a calm in which everything must finish."""

from msgspec.structs import replace

from bidwire_node.check_result import CheckResult
from bidwire_shared.model.job import Input, JobSpec, PoolShare, Verify
from bidwire_shared.model.node_info import NodeInfo
from bidwire_shared.model.resources import Device, Hardware, Resources
from bidwire_shared.protocol import api
from tests.faults import calm, changes, checkpoints, later_starts, promises
from tests.faults.volumes import Volumes
from tests.faults.world import CONFIG, World

STORM_S = 12.0
CALM_S = 1800.0
# What a seed adds to its jobs and faults, by its remainder.
STORIES = [
    (),
    (),
    (changes,),
    (later_starts,),
    (checkpoints,),
    (changes, later_starts),
    (changes, checkpoints),
]


def node(name, cpus=2, gpus=0, **fields):
    hardware = Hardware(cpus * 1000, 8 << 30, 0, (Device("T4", 16 << 30),) * gpus)
    labels = {"name": name} | fields.pop("labels", {})
    return NodeInfo(name, hardware, tuple(f"{name}-{i}" for i in range(gpus)), labels=labels, **fields)


def job(seconds, *codes, **fields):
    """`seconds` may list several, joined by commas, which the tasks take in turn."""
    return JobSpec((str(seconds), *map(str, codes or [0])), **fields)


def _random_job(rng, gpus):
    need = rng.choice([Resources(), Resources(), Resources(500, 3 << 30), Resources(2000)])
    if gpus and rng.random() < 0.3:
        need = Resources(500, gpu_milli=rng.choice([300, 600, 1000, 2000]))
    seconds, count = rng.choice(
        [("0.002", 25), ("0.002,0.002,0.002,0.002,0.002,2", 12), (0.3, 3), (4, 2), (15, 1)]
    )
    spec = job(
        seconds,
        *rng.choice([[0], [0], [0], [1, 0], [3]]),
        count=count,
        resources=need,
        retries=rng.choice([0, 0, 1, 4]) if count < 5 else 0,
        on_lost=rng.choice(["retry", "retry", "fail"]),
        priority=rng.choice([0, 0, 1]),
        outputs=("out",) if count < 5 and rng.random() < 0.5 else (),
        placement=rng.choice(["auto", "auto", "spread", "binpack"]),
    )
    # With a small input, short tasks that have outputs are sent ahead too.
    has_files = count >= 5 and spec.priority
    return replace(spec, inputs=(Input(target="in"),), outputs=("out",)) if has_files else spec


def _elaborate(rng, spec, number, infos):
    """The job with some of the queue's features, or one of another type."""
    pools = sorted({info.pool for info in infos})
    split = rng.choice(
        [{}, {pool: PoolShare(rng.randint(1, 3), max=rng.choice([None, 1, 2])) for pool in pools}]
    )
    small = {"resources": Resources(50), "on_lost": spec.on_lost}
    match rng.choice(
        ["sweep", "limited", "verify", "verify", "pools", "timeout", "service", "daemon", "ops"]
    ):
        case "sweep":
            spec = job("{{s}}", 0, count=3, matrix={"s": ("0.002", "0.3", "1")}, outputs=("out",))
        case "limited":
            spec = replace(spec, max_running=rng.randint(1, 2))
        case "verify":
            spec = replace(spec, count=min(spec.count, 3), verify=Verify(rng.randint(2, 3), 2))
        case "pools":
            spec = replace(spec, pools=split)
        case "timeout":
            spec = replace(spec, timeout_s=rng.choice([1.0, 5.0]), kill_grace_s=0.0)
        case "service":
            seconds, code = rng.choice([(calm.FOREVER, 0), (0.3, 1), (0.3, 0)])
            pooled = rng.choice([None, {}])
            spec = job(seconds, code, type="service", count=rng.randint(1, 3), pools=pooled, **small)
        case "daemon":
            spec = job(rng.choice([calm.FOREVER, 0.3]), type="daemon", **small)
        case "ops":
            spec = replace(spec, type="ops", count=1)
    if rng.random() < 0.2:
        spec = replace(spec, queue_timeout_s=rng.choice([0.5, 5.0]))
    if number and rng.random() < 0.4:
        spec = replace(
            spec, after=tuple(f"job{n}" for n in rng.sample(range(number), rng.randint(1, number)))
        )
    return spec


class Storm:
    """A `gentle` one only restarts and interrupts things, which must cost no attempt."""

    def __init__(self, world, gentle):
        self.world, self.rng, self.gentle = world, world.rng, gentle
        self.faults = [self.crash_requester, self.restart_agent, self.stop_nats, self.jump_clock, self.meddle]
        self.faults.append(self.scale)
        if not gentle:
            self.faults += [self.usurp, self.partition, self.pause, self.crash_keeper, self.cut_power]
            self.faults += [self.replace_machine, self.drain, self.withhold, self.partition]
            self.faults.append(self.break_node)
        self._recovers_at = {}
        self.ends_at = STORM_S

    def strike(self):
        if any(machine.on for machine in self.world.machines):
            self.rng.choice(self.faults)()
        promises.check_explained(self.world)

    def _machine(self):
        return self.rng.choice([machine for machine in self.world.machines if machine.on])

    def some_job(self):
        """One that has not ended, more often than not."""
        jobs = self.world.journal.committed.jobs
        unfinished = [job.id for job in jobs.values() if job.ended_at is None]
        return self.rng.choice((self.rng.random() < 0.8 and unfinished) or list(jobs) or [None])

    def crash_requester(self):
        if self.world.leader:
            self.world.leader.alive = False
            self.world.after(self.rng.choice([0.01, 1, 8]), self.world.start_requester)

    def usurp(self):
        """A standby takes over while the leader still runs."""
        self.world.start_requester()

    def restart_agent(self):
        machine = self._machine()
        # Restarts that follow each other without a word between would add up to a lost node.
        if self.world.time >= self._recovers_at.get(machine, 0):
            self._recovers_at[machine] = self.world.time + 8
            machine.restart_agent(self.rng.uniform(0, 1), cleanly=self.rng.random() < 0.5)

    def stop_nats(self):
        if not self.world.nats_down:
            self.world.nats_down = True
            self.world.after(self.rng.choice([0.1, 2, 9]), self._start_nats)

    def _start_nats(self):
        self.world.nats_down = False
        for machine in self.world.machines:
            machine.reconnect()

    def jump_clock(self):
        self.world.wall_offset += self.rng.uniform(-3600, 3600)

    def meddle(self):
        if self.world.acknowledged:
            job_id = self.rng.choice(sorted(self.world.acknowledged))
            tasks = self.rng.choice([None, ((0, 1),)])
            self.world.call(api.Cancel(job_id, tasks))
            if self.rng.random() < 0.6:
                token = f"t{self.rng.getrandbits(32)}"
                self.world.after(self.rng.choice([0.001, 1]), self.world.call, api.Retry(job_id, token))

    def scale(self):
        for job in self.world.journal.committed.jobs.values():
            for delay in (0, self.rng.choice([0.001, 0.2, 2])) if job.spec.type == "service" else ():
                self.world.after(delay, self.world.call, api.Scale(job.id, self.rng.randint(0, 5)))

    def partition(self):
        victim = self.rng.choice([self._machine(), self._machine(), self.world.leader])
        if victim:
            self.world.cut_off.add(victim)
            self.world.after(self.rng.uniform(0.1, 12), self.world.cut_off.discard, victim)

    def lose_node(self, name=None):
        """For just so long that its attempts are given up, and may be adopted."""
        busy = [each for each in self.world.machines if each.running and name in (None, each.info.name)]
        machine = self.rng.choice(busy or self.world.machines)
        self.world.cut_off.add(machine)
        self.world.after(self.rng.uniform(7, 10), self.world.cut_off.discard, machine)

    def pause(self):
        if victim := self.rng.choice([self._machine().agent, self.world.leader]):
            victim.pause(self.rng.uniform(0.1, 10))

    def crash_keeper(self):
        self._machine().crash_keeper()

    def cut_power(self):
        self._machine().cut_power(self.rng.uniform(0.1, 10))

    def replace_machine(self):
        """Another machine takes a name, whose owner is gone, cut off or alive and well."""
        old = self._machine()
        fate = self.rng.choice(["gone", "cut off", "well"])
        if fate == "gone":
            old.switch_off()
        elif fate == "cut off":
            self.world.cut_off.add(old)
        self.world.add_machine(old.info)

    def drain(self):
        self.world.call(api.Drain(self._machine().info.name, evict=self.rng.random() < 0.7))

    def break_node(self):
        machine = self._machine()
        machine.cannot_start = True
        self.world.after(self.rng.uniform(0.1, 20), setattr, machine, "cannot_start", False)

    def withhold(self):
        machine = self._machine()
        if machine.info.volume_ids:
            index = self.rng.randrange(len(machine.info.volume_ids))
            machine.info = replace(machine.info, withheld_volumes={index: "its disk is read-only"})
            machine.receive(machine.info)
        if machine.info.gpu_ids:
            machine.info = replace(machine.info, withheld_gpus={0: "in use outside Bidwire"})
            machine.receive(machine.info)


def _make_moody(world, machine):
    moods = [CheckResult(), CheckResult(), CheckResult(surcharge=5.0), CheckResult("not now")]
    machine.check_job = lambda job, spec: world.rng.choice([*moods, None])
    machine.consult = lambda ask: world.rng.choice(moods)


def _stream(world, storm):
    """Short jobs in quick succession, which enter the queue in groups. Returns the calls' tokens."""
    began, ids = world.rng.uniform(0.1, 1), [f"short{number:02}" for number in range(12)]
    for number, job_id in enumerate(ids):
        world.after(began + 0.002 * number, world.call, api.Submit([api.NewJob(job_id, job(0.002))]), job_id)
    world.after(began + world.rng.uniform(0, 0.04), storm.strike)
    return ids


def _begin_stories(world, storm, modules):
    stories = [module.Story(world, storm) for module in modules]
    for story in stories:
        # A few at a time, or those that end jobs would leave the others nothing to act on.
        acts = world.rng.sample(story.acts, 3)
        for _ in range(world.rng.randint(1, 8)):
            world.after(world.rng.uniform(0, STORM_S), world.rng.choice(acts))
    world.on_record = lambda record: [story.aim(record) for story in stories]
    return stories


def run_seed(seed):
    gentle, elaborate = seed % 4 == 0, seed % 3 > 0
    world = World(seed, replace(CONFIG, reserve_after_s=2.0) if elaborate else CONFIG)
    rng = world.rng
    gpus = rng.choice([0, 0, 2])
    world.token_nodes, world.own_node = frozenset({"b.example"}), "a"
    world.start_requester()
    infos = [node("a", 2, gpus), node("b.example", 3), node("c", 2, gpus, pool="far")]
    infos = infos[: rng.choice([1, 2, 3, 3, 3] if elaborate else [1, 2, 3])]
    volumes = Volumes(seed)
    infos = [volumes.for_node(info) for info in infos]
    for info in infos:
        machine = world.add_machine(info)
        machine.lies, machine.publishing_s = rng.random() < 0.2, rng.choice([0, 0, 1.5])
        if rng.random() < 0.2:
            _make_moody(world, machine)
        if not gentle:
            machine.frailty = rng.choice([0, 0, 0.005])
    if not gentle:
        world.loss, world.repeats, world.delays = (rng.choice([0, 0.02, 0.2]) for _ in range(3))
    storm, calls = Storm(world, gentle), []
    changed, later = changes.Promises(world), later_starts.Promises(world)
    world.journal.committed.watchers += changed, later
    world.on_answer = changed.answered
    stories = _begin_stories(world, storm, STORIES[seed % len(STORIES)])
    for number, at in enumerate(sorted(rng.uniform(0, STORM_S / 2) for _ in range(rng.randint(2, 5)))):
        spec = _random_job(rng, gpus)
        spec = _elaborate(rng, spec, number, infos) if elaborate and rng.random() < 0.8 else spec
        for story in stories:
            spec = story.vary(spec, number)
        spec = volumes.for_job(spec)
        calls.append(f"submit{number}")
        owner = rng.choice(changes.OWNERS if stories else changes.OWNERS[:1])
        world.after(at, world.call, api.Submit([api.NewJob(f"job{number}", spec)]), calls[-1], owner)
        # Faults are aimed at the moments when most is in flight.
        if rng.random() < 0.6:
            world.after(at + rng.uniform(0, 0.02), storm.strike)
    if seed % 5 == 0:
        calls += _stream(world, storm)
    for _ in range(rng.randint(1, 5)):
        world.after(rng.uniform(0, STORM_S), storm.strike)
    for _ in range(3):
        world.after(rng.uniform(0, STORM_S), world.store.fetch_some)
        world.after(rng.uniform(0, STORM_S), world.store.squeeze)
    world.run(STORM_S + 0.1)
    world.on_record = lambda record: None
    calm_down(world, infos, changed)
    assert world.run(CALM_S, lambda: all(call in world.answers for call in calls))
    for call in calls:
        # A job may come before its dependency or its pool, or name a service as its dependency.
        answer = world.answers[call]
        assert isinstance(answer, list) or answer.message.startswith(("after: ", "there is no pool")), answer
    calm.see_it_through(world, CALM_S, later)
    world.run(4)
    calm.see_it_through(world, CALM_S, later)
    world.run(1.1)
    promises.check_acknowledged(world)
    promises.check_all_free(world)
    if gentle:
        jobs = world.journal.committed.jobs.values()
        lost = [a for job in jobs for task in job.tasks.values() for a in task.attempts if a.state == "lost"]
        assert not lost, f"restarts and outages alone lost {lost}"
    _retire(world)
    return world


def _retire(world):
    """A requester with the least retention that can be set must still keep every unfetched result."""
    world.store.fetch_some()
    world.config = replace(world.config, keep_jobs=1, keep_tasks=1, keep_jobs_s=1.0)
    world.leader.alive = False
    world.start_requester()
    world.run(3.5)
    world.store.squeeze()
    world.run(0.1)
    promises.check_results(world)


def _await(world, command):
    token = world.call(command)
    assert world.run(CALM_S, lambda: token in world.answers)


def calm_down(world, infos, changed):
    """End the faults, let the last delayed messages land, and do what an operator would."""
    world.heal()
    for machine in world.machines:
        machine.frailty = 0
        machine.info = replace(machine.info, withheld_gpus={}, withheld_volumes={})
        machine.receive(machine.info)
    world.run(14)
    changed.check_delivered()
    for info in infos:
        if not any(machine.on and machine.info.name == info.name for machine in world.machines):
            if info.name in world.token_nodes:
                _await(world, api.Forget(info.name))
            world.add_machine(info)
        world.call(api.Resume(info.name))
