"""Start times, schedules and `after_any`: what is promised of them, and jobs and faults that try it."""

from msgspec.structs import replace

from bidwire_requester.state import records
from bidwire_shared.model.job_update import JobUpdate
from bidwire_shared.protocol import api

DAY_S = 86400
# Lines whose firings are multiples of a period, so that the promises need no cron of their own.
PERIODS_S = {"CRON_TZ=UTC * * * * *": 60, "CRON_TZ=UTC */2 * * * *": 120}


def _next_firing(spec, after):
    period_s = PERIODS_S[spec.cron]
    return (max(after, (spec.start_at or 0) - 0.001) // period_s + 1) * period_s


class Promises:
    """Sees each record before the journal applies it. `due` is when a job may start, or a schedule fire."""

    def __init__(self, world):
        self.world, self.state = world, world.journal.committed
        self.due = {}
        self.fired_at = {}
        self.made = {}
        self._made_before = {}
        self._after_any = {}

    def see(self, record):
        for others in self._after_any.values():
            others.difference_update(self.state.ended)
        if isinstance(record, records.Submitted):
            self._set(record.job, record.spec, record.at)
            if record.spec.after_any:
                self._after_any[record.job] = set(record.spec.after_any)
        elif isinstance(record, records.Updated):
            self._updated(self.state.jobs[record.job], record)
        elif isinstance(record, records.BecameDue):
            assert record.at >= self.due.pop(record.job), f"{record.job} is released before its time"
        elif isinstance(record, records.Fired):
            self._fired(self.state.jobs[record.schedule], record)
        elif isinstance(record, records.Placed):
            job = record.awards[0].job
            assert job not in self.due, f"{job} starts before its time, or is a schedule"
            assert not self._after_any.get(job), f"{job} starts before {self._after_any[job]} have ended"

    def _set(self, job, spec, now):
        self.due.pop(job, None)
        if spec.cron:
            self.due[job] = _next_firing(spec, now)
        elif spec.start_at and spec.start_at > now:
            self.due[job] = spec.start_at

    def _updated(self, job, record):
        spec, now = record.update.applied_to(job.spec), record.at
        is_revived = spec.cron and job.ended_at is not None
        if is_revived or (spec.cron, spec.start_at) != (job.spec.cron, job.spec.start_at):
            self._set(job.id, spec, min(max(now, self.fired_at.get(job.id, 0)), now + DAY_S))
        if spec.cron and record.not_before < self.due[job.id]:
            far = _next_firing(spec, now + DAY_S) <= self.due[job.id]
            assert far, f"{job.id} is set to repeat a firing: {record}"
            fired_at = self.fired_at.get(job.id, 0)
            self._set(job.id, spec, fired_at if now < fired_at <= now + DAY_S else now)

    def _fired(self, schedule, record):
        assert schedule.ended_at is None, f"{schedule.id} fires after it was cancelled"
        assert record.at >= self.due[schedule.id], f"{schedule.id} fires early, or twice for one time"
        assert record.job not in self.state.jobs, f"{record.job} is made twice"
        assert not self._is_busy(schedule), f"{schedule.id} fires while its last job has not ended"
        jobs = self.state.jobs
        assert all(jobs[other].state == "succeeded" for other in schedule.spec.after), "it fires too soon"
        assert not self._after_any.get(schedule.id), f"{schedule.id} fires before the others have ended"
        self.made[schedule.id], self.fired_at[schedule.id] = record.job, record.at
        self._set(schedule.id, schedule.spec, record.at)

    def _is_busy(self, schedule):
        last = self.state.jobs.get(self.made.get(schedule.id))
        return last is not None and last.ended_at is None

    def demand_progress(self, job):
        """In the calm. It moves the clock on to the job's time, and ends a schedule once that has fired."""
        world = self.world
        if self._made_before.setdefault(job.id, self.made.get(job.id)) != self.made.get(job.id):
            world.call(api.Cancel(job.id))
            return
        if job.id not in self.due or job.awaits or self._is_busy(job):
            return
        due = self.due[job.id]
        if job.spec.cron:
            assert due <= _next_firing(job.spec, world.now.wall + DAY_S), f"{job.id} waits for a wrong clock"
        world.wall_offset += max(due - world.now.wall, 0)
        moved_on = world.run(5, lambda: self.due.get(job.id) != due or job.ended_at or self._is_busy(job))
        assert moved_on, f"{job.id} is due, and nothing happens"


class Story:
    """Jobs that start later, under a clock that hurries from one minute to the next."""

    def __init__(self, world, storm):
        self.world, self.rng, self.storm = world, world.rng, storm
        self.acts = [self.next_minute] * 6 + [self.set_back, self.wrong_date, self.reschedule, storm.meddle]

    def vary(self, spec, number):
        rng, now = self.rng, self.world.now.wall
        if rng.random() < 0.4:
            spec = replace(spec, start_at=now + rng.choice([-5, 3, 8, 100]))
        if not spec.keeps_running and rng.random() < 0.6:
            spec = replace(spec, cron=rng.choice(list(PERIODS_S)), count=min(spec.count, 3))
        if number and rng.random() < 0.3:
            spec = replace(spec, after_any=(f"job{rng.randrange(number)}",))
        return spec

    def aim(self, record):
        """Just as a firing is on its way to the journal, or its acknowledgement on the way back."""
        if isinstance(record, records.Fired | records.BecameDue) and self.rng.random() < 0.4:
            storm = self.storm
            acts = [storm.crash_requester, storm.strike, self.set_back, self.next_minute]
            acts += [] if storm.gentle else [storm.usurp, storm.usurp]
            self.world.after(self.rng.choice([0, 0.0004, 0.002]), self.rng.choice(acts))

    def next_minute(self):
        self.world.wall_offset += 60 - self.world.now.wall % 60 - self.rng.uniform(0, 0.5)

    def set_back(self):
        self.world.wall_offset -= self.rng.choice([2, 61, 200])

    def wrong_date(self):
        """A clock is days ahead for a moment."""
        self._move(3 * DAY_S)
        self.world.after(self.rng.uniform(0.5, 3), self._move, -3 * DAY_S)

    def _move(self, seconds):
        self.world.wall_offset += seconds

    def reschedule(self):
        rng, world = self.rng, self.world
        if job := self.storm.some_job():
            start_at = rng.choice([None, world.now.wall + 2, world.now.wall + 100])
            update = rng.choice([JobUpdate(start_at=start_at), JobUpdate(cron=rng.choice(list(PERIODS_S)))])
            world.call(api.Update(job, update))
