"""Checkpoints: what is promised of them, and long runs that are evicted, time out and lose their nodes."""

from collections import Counter

from msgspec.structs import replace

from bidwire_requester.kinds.batch import MAX_LOSSES
from bidwire_requester.retention.files import GRACE_S
from bidwire_requester.state import records
from bidwire_shared.protocol import api
from bidwire_shared.protocol.transfer import Result


def _task(save):
    return save.job, save.index


def _order(save):
    return (save.number, save.save) if save else (0, 0)


class Promises:
    """Sees each record before the journal applies it. `current` is the save that each task ought to have."""

    def __init__(self, world):
        self.world, self.state = world, world.journal.committed
        self.progress_s = {None: 0.0}
        self.current = {}
        self.resumed = 0
        self._losses = Counter()
        self._unchecked = None

    def see(self, record):
        self._check_last_save()
        if isinstance(record, records.CheckpointSaved):
            self._saved(Result(record.job, record.index, record.number, record.save))
        elif isinstance(record, records.AttemptEnded):
            attempt = self.state.live[record.node][record.seq]
            if self.state.jobs[attempt.job].spec.checkpoint:
                self._ended(attempt, record)

    def _saved(self, save):
        if not (job := self.state.jobs.get(save.job)):
            return
        self._unchecked, before = save, self.current.get(_task(save))
        task = job.tasks.get(save.index)
        if task and task.attempts[-1].number == save.number and _order(save) > _order(before):
            assert save in self.world.store.files, f"{save} becomes current, and is not stored"
            assert self.progress_s[save] >= self.progress_s[before], f"{save} is behind {before}"
            self.current[_task(save)] = save
            del self._losses[_task(save)]

    def _check_last_save(self):
        if save := self._unchecked:
            self._unchecked, task = None, self.state.jobs[save.job].tasks.get(save.index)
            found, wanted = task and task.checkpoint, self.current.get(_task(save))
            assert _order(found) == _order(wanted), f"{found} is current in place of {wanted}"

    def _ended(self, attempt, record):
        task = _task(attempt)
        if record.state == "lost":
            self._losses[task] += 1
            gives_up = record.then == "failed" and self.state.jobs[attempt.job].spec.on_lost == "retry"
            assert not gives_up or self._losses[task] > MAX_LOSSES, (
                f"{task} advances, and fails for its nodes"
            )
        elif attempt.grace_s != 0 and self.state.jobs[attempt.job].spec.outputs:
            saved_s = self.progress_s[self.current.get(task)]
            for machine in self.world.machines:
                kept, process = machine.kept.get(attempt.seq), machine.processes.get(attempt.seq)
                if kept and machine.info.name == attempt.node and process and process.boot == machine.boot:
                    done_s = process.progress_s(self.world.time)
                    assert _task(kept.identity) != task or saved_s >= done_s, f"{attempt} lost its last work"

    def acknowledged(self, save):
        """Its node may now delete every older one."""
        assert _order(self.current.get(_task(save))) >= _order(save), f"{save} is acknowledged, and lost"

    def restore(self, host, launch):
        """The progress that the attempt starts from, or None if its save is gone."""
        job, index, resume = launch.job, launch.grant.index, launch.resume
        save = Result(job, index, resume.number, resume.save) if resume and resume.save else None
        is_stored = not save or save in self.world.store.files
        attempt = self.state.live.get(host.info.name, {}).get(launch.seq)
        if attempt and _task(attempt) == (job, index):
            assert save == self.current.get((job, index)), f"{attempt} resumes from {save}, not the current"
            assert is_stored, f"{attempt} resumes from {save}, which is gone"
        self.resumed += bool(save)
        return self.progress_s[save] if is_stored else None

    def check_removal(self, save):
        if save == self.current.get(_task(save)):
            assert save in self.world.store.fetched, f"{save} was removed, and its owner has not fetched it"
            job = self.state.jobs.get(save.job)
            assert not job or job.task_state(save.index) == "succeeded", f"{save} was removed, and is needed"

    def check_kept(self):
        self._check_last_save()
        for save in set(self.current.values()) - self.world.store.fetched:
            assert save in self.world.store.files and save.job in self.state.jobs, f"{save} is gone"


class Story:
    """Runs that advance and save, and all that interrupts them."""

    def __init__(self, world, storm):
        self.world, self.rng, self.storm = world, world.rng, storm
        self.acts = [self.evict, self.evict, storm.meddle, self.sweep_later, world.store.fetch_some]
        self.acts += [] if storm.gentle else [storm.lose_node, storm.lose_node, self.crash_keepers]

    def vary(self, spec, number):
        rng = self.rng
        if spec.verify or spec.matrix or spec.keeps_running or (number and rng.random() < 0.5):
            return spec
        spec = replace(spec, command=(rng.choice(["3", "14"]), *spec.command[1:]), count=min(spec.count, 2))
        spec = replace(spec, checkpoint="ckpt", checkpoint_every_s=rng.choice([0.7, 2.0]), outputs=("out",))
        return replace(spec, timeout_s=4.0, retries=4) if rng.random() < 0.3 else spec

    def aim(self, record):
        """Just as a save is on its way to the journal, or its acknowledgement on the way back."""
        if isinstance(record, records.CheckpointSaved) and self.rng.random() < 0.15:
            act = self.rng.choice([self.storm.strike, self.world.store.squeeze, self.evict])
            self.world.after(self.rng.choice([0, 0.0004, 0.002]), act)
            save = Result(record.job, record.index, record.number, record.save)
            self.world.after(self.rng.uniform(1, 4), self._report_again, save)

    def _report_again(self, save):
        """A request that was sent twice, and held up for long."""
        if self.world.leader:
            self.world.leader.saves.note(lambda failure: None, save)

    def sweep_later(self):
        """By a clock so far on that a save which is stored, and not yet reported, looks abandoned."""
        self.world.wall_offset += GRACE_S
        self.world.store.squeeze()

    def evict(self):
        name = self.rng.choice(self.world.machines).info.name
        self.world.call(api.Drain(name, evict=True))
        self.world.after(self.rng.uniform(0.1, 2), self.world.call, api.Resume(name))

    def crash_keepers(self, times=5):
        """More often than a task that does not advance may be lost."""
        if times and self.world.time < self.storm.ends_at:
            for machine in self.world.machines:
                machine.crash_keeper()
            self.world.after(1.6, self.crash_keepers, times - 1)
