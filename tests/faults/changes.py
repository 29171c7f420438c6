"""Changes to jobs, labels and access: what is promised of them, and commands that race with all else."""

from functools import partial

from msgspec.structs import replace

from bidwire_requester.state import ranges, records
from bidwire_shared.errors import BidwireError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.selectors import parse_selectors
from bidwire_shared.protocol import api
from tests.faults import promises
from tests.faults.machines import STUBBORN

OWNERS = ("someone", "another")


class Promises:
    """Sees each record before the journal applies it, and the requester as it answers a command."""

    def __init__(self, world):
        self.world, self.state = world, world.journal.committed
        self._labels = {}
        self._access_changes = set()

    def see(self, record):
        promises.check_resources(self.world)
        if isinstance(record, records.Placed):
            for award in record.awards:
                self._awarded(award)
        elif isinstance(record, records.NodeLabelled):
            self._labels.setdefault(record.node, {}).update(record.labels)
        elif isinstance(record, records.NodeForgotten):
            assert not self.state.live[record.node], f"{record.node} is forgotten with its attempts"
            self._labels.pop(record.node, None)
        elif isinstance(record, records.Audited) and record.access_change:
            assert record.access_change not in self._access_changes, f"{record} is done twice"
            self._access_changes.add(record.access_change)

    def _awarded(self, award):
        labels = self.state.nodes[award.node].info.labels
        assert all(labels.get(key) == value for key, value in self._labels.get(award.node, {}).items()), (
            f"{award.node} has lost an admin's label"
        )
        job = self.state.jobs[award.job]
        # A task that is bound to a node stays bound.
        if not job.spec.on_every_node:
            assert all(selector.matches(labels) for selector in parse_selectors(job.spec.select)), (
                f"{job.id} goes to {award.node}, which does not match {job.spec.select}"
            )

    def answered(self, state, call, answer, written):
        """`state` is the requester's own, and `written` has the records of a step with only this call."""
        command = call.command
        if isinstance(answer, BidwireError):
            changes = (records.Updated, records.Retried, records.NodeLabelled, records.NodeForgotten)
            assert not any(isinstance(record, changes) for record in written), f"refused, and done: {command}"
        elif isinstance(command, api.Update) or (isinstance(command, api.Retry) and answer.changed):
            assert not command.update.differences(state.jobs[command.job].spec), f"not done: {command}"
        elif isinstance(command, api.Cancel):
            _check_cancelled(state.jobs[command.job], command.tasks, command.force)
        elif isinstance(command, api.CancelAll):
            _check_all_cancelled(state, command.owner, command.force, written)
        elif isinstance(command, api.Forget):
            assert command.node not in state.nodes
        elif isinstance(command, api.AccessChanged):
            is_new = any(getattr(record, "access_change", None) for record in written)
            assert is_new or command.number <= state.audit.access_seen.get(command.list_id, 0)
            if is_new and command.action == "revoke" and command.role == "node":
                assert command.name not in state.nodes, f"{command.name} is revoked, and still there"
            elif is_new and command.action == "revoke" and not command.keep_jobs:
                _check_all_cancelled(state, command.name, False, written)
            elif command.role == "client":
                assert not any(isinstance(record, records.Cancelled) for record in written), command

    def check_delivered(self):
        """Once messages have been getting through for a while, the keepers know what the journal says."""
        for machine in self.world.machines:
            for kept in machine.running if machine.on else ():
                attempt = self.state.live.get(machine.info.name, {}).get(kept.seq)
                process = machine.processes[kept.seq]
                if attempt and attempt.grace_s == 0:
                    raise AssertionError(f"{attempt} was cancelled by force, and still runs")
                if attempt and not attempt.stop:
                    wanted_s = self.state.jobs[attempt.job].spec.timeout_s
                    assert process.timeout_s == wanted_s, f"{attempt} has not got the timeout {wanted_s}"


def let_all_match(world):
    """In the calm, owners and admins take back whatever leaves a job without its nodes."""
    state = world.journal.committed
    for name in [name for name, node in state.nodes.items() if "closed" in node.info.labels]:
        world.call(api.Label(name, {"closed": None}))
    for job in state.jobs.values():
        if job.spec.select == "name=a" and job.counts["queued"]:
            world.call(api.Update(job.id, JobUpdate(select="")))


def _check_cancelled(job, tasks, force):
    chosen = ranges.merged(tasks or [(0, job.count)])
    # A daemon that still has a task takes up the others again.
    if job.spec.type == "daemon" and tasks:
        return
    assert not ranges.split(job.unstarted, chosen)[0], f"{job.id} is cancelled, and still waits"
    for _, task in job.started_among(chosen):
        assert task.state != "queued", f"{job.id} is cancelled, and still waits"
        for attempt in task.running():
            assert attempt.stop == "cancel", f"{attempt} is cancelled, and not being stopped"
            assert attempt.grace_s == 0 or not force, f"{attempt} is cancelled by force, and has its grace"


def _check_all_cancelled(state, owner, force, written):
    for job in state.jobs.values():
        if job.owner == owner:
            _check_cancelled(job, None, force)
    for job in [state.jobs[record.job] for record in written if isinstance(record, records.Cancelled)]:
        assert job.owner == owner or job.spec.type == "daemon", f"{job.id} is not one of {owner}'s"


class Story:
    """Owners change their minds, above all while a job is at auction, on its way to a node, or lost."""

    def __init__(self, world, storm):
        self.world, self.rng, self.storm = world, world.rng, storm
        self.acts = [self.update] * 4 + [self.retry, self.retry, self.label, self.force, self.cancel_all]
        self.acts += [self.change_client] + ([] if storm.gentle else [self.forget, self.change_node])
        self.acts += [] if storm.gentle else [storm.lose_node] * 2
        self._access_changes = []
        if not storm.gentle and self.rng.random() < 0.25:
            # It can go nowhere else, so it waits to be adopted.
            spec = JobSpec(("30", "0"), resources=Resources(100), select="name=a", timeout_s=60.0)
            world.call(api.Submit([api.NewJob("adoptable", spec)]))
            world.after(2, storm.lose_node, "a")

    def vary(self, spec, number):
        rng = self.rng
        if spec.type == "batch" and not spec.matrix and rng.random() < 0.4:
            # Long enough to be running still when the calm begins.
            spec = replace(spec, command=("30", "0"), count=rng.randint(1, 2), timeout_s=60.0)
            spec = replace(spec, kill_grace_s=60.0, stop_signal=STUBBORN, outputs=rng.choice([(), ("out",)]))
        select = rng.choice(["", "!closed", "name=a" if spec.type == "batch" and not spec.verify else ""])
        return replace(spec, select=select if spec.pools is None else "")

    def aim(self, record):
        rng, state = self.rng, self.world.journal.committed
        if isinstance(record, records.Submitted):
            act = rng.choice([self.update, self.update, self.label])
            self.world.after(rng.choice([0, 0, 0.0004, 0.01]), self._maybe, 0.5, act, record.job)
        elif isinstance(record, records.Placed):
            job, act = record.awards[0].job, rng.choice([self.update, self.extend, self.extend, self.force])
            is_long = job in state.jobs and state.jobs[job].spec.stop_signal == STUBBORN
            self.world.after(rng.choice([0, 0.1]), self._maybe, 0.6 if is_long else 0.1, act, job)
        elif isinstance(record, records.NodeLost):
            # It comes back just after the change, to have its attempts adopted.
            for job in dict.fromkeys(attempt.job for attempt in state.live.get(record.node, {}).values()):
                rng.choice([self.extend, partial(self.update, field="resources")])(job)
            self.world.after(0.1, self.world.cut_off.clear)
        elif isinstance(record, records.Updated) and rng.random() < 0.2:
            self.world.after(rng.choice([0, 0.0004, 0.002]), self.storm.strike)

    def _maybe(self, chance, act, job):
        if self.rng.random() < chance:
            act(job)

    def _changes(self, job, field=None):
        choices = {
            "timeout_s": [None, 1.0, 28.0, 90.0],
            "resources": [Resources(), Resources(500, 3 << 30), Resources(2000)],
            "priority": [-1, 0, 2],
            "select": ["", "!closed", "name=a"],
            "max_running": [None, 1, 2],
            "retries": [0, 2],
            "queue_timeout_s": [None, 2.0],
        }
        jobs = self.world.journal.committed.jobs
        if job not in jobs or jobs[job].spec.keeps_running:  # It must leave room for the others.
            choices["resources"] = [Resources(50), Resources(60)]
        fields = [field] if field else self.rng.sample(list(choices), self.rng.randint(1, 2))
        return JobUpdate(**{field: self.rng.choice(choices[field]) for field in fields})

    def update(self, job=None, field=None):
        if job := job or self.storm.some_job():
            self.world.call(api.Update(job, self._changes(job, field)))

    def extend(self, job):
        self.world.call(api.Update(job, JobUpdate(timeout_s=self.rng.uniform(40, 90))))

    def retry(self):
        if job := self.storm.some_job():
            self.world.call(api.Cancel(job, self.rng.choice([None, ((0, 1),)]), force=True))
            retry = api.Retry(job, f"t{self.rng.getrandbits(32)}", None, self._changes(job))
            self.world.after(self.rng.choice([0.001, 1]), self.world.call, retry)

    def force(self, job=None):
        """After a plain cancel, which a stubborn task outlasts."""
        if job := job or self.storm.some_job():
            self.world.call(api.Cancel(job))
            self.world.after(self.rng.choice([0, 1]), self.world.call, api.Cancel(job, force=True))

    def cancel_all(self):
        self.world.call(api.CancelAll(self.rng.choice(OWNERS), force=self.rng.random() < 0.5))

    def label(self, job=None):
        name = self.rng.choice(self.world.machines).info.name
        self.world.call(api.Label(name, {"closed": "yes"}))
        if self.rng.random() < 0.7:
            self.world.after(self.rng.uniform(0, 3), self.world.call, api.Label(name, {"closed": None}))

    def forget(self):
        """Of a node that is dead, only cut off, or well."""
        machine = self.rng.choice(self.world.machines)
        fate = self.rng.choice(["dead", "cut off", "well"])
        if fate == "dead":
            machine.switch_off()
        elif fate == "cut off":
            self.world.cut_off.add(machine)
        self._forget(machine.info.name, 5)

    def _forget(self, name, tries):
        self.world.call(api.Forget(name))
        if tries:
            self.world.after(1, self._forget, name, tries - 1)

    def change_client(self):
        self._tell("revoke", "client", self.rng.choice(OWNERS), keep_jobs=self.rng.random() < 0.3)

    def change_node(self):
        machine, action = self.rng.choice(self.world.machines), self.rng.choice(["renew", "expire", "revoke"])
        if action == "revoke":
            machine.switch_off()
        self._tell(action, "node", machine.info.name)

    def _tell(self, *what, **options):
        """A change is told once the one before it has been answered, and may be told again much later."""
        world, told = self.world, self._access_changes
        if not told or told[-1] in world.answers:
            change = api.AccessChanged("list", len(told) + 1, world.now.wall, "owner", *what, **options)
            told.append(world.call(change))
            world.after(self.rng.uniform(0, 5), world.call, change)
