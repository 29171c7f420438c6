"""The store of results, as a model that the real rules of retention empty, and an owner who fetches some."""

from functools import partial

from bidwire_requester.retention.files import FOR_ROOM, FileRules, StoredFile
from bidwire_requester.state.records import ResultsRemoved
from bidwire_requester.state_machine import StoreChanged
from bidwire_shared.protocol import api
from bidwire_shared.protocol.transfer import Result


class Store:
    """Each result takes one byte. `fetched` is what owners really have, whatever the requester believes."""

    def __init__(self, world):
        self.world = world
        self.files = {}
        self.fetched = set()
        self.removed = 0

    def put(self, result):
        self.files.setdefault(result, StoredFile(str(result), 1, self.world.now.wall, result))

    def fetch_some(self):
        self._fetch_some_saves()
        for job in self.world.journal.committed.jobs.values():
            for attempt in [a for task in job.tasks.values() for a in task.attempts if a.result]:
                result = Result(job.id, attempt.index, attempt.number)
                if result in self.files and self.world.rng.random() < 0.5:
                    self.fetched.add(result)
                    self.world.call(
                        api.MarkFetched(job.id, [(attempt.index, attempt.number)]), client=job.owner
                    )

    def _fetch_some_saves(self):
        for save in self.world.checkpoints.current.values():
            if save in self.files and self.world.rng.random() < 0.5:
                self.fetched.add(save)
                owner = self.world.journal.committed.jobs[save.job].owner
                self.world.call(api.MarkFetched(save.job, [], [(save.index, save.save)]), client=owner)

    def squeeze(self):
        """Any requester that thinks it leads wants all the room that it can get, as `Retention` would."""
        for process in self.world.requesters:
            rules = FileRules(process.machine.cluster.state, self.world.now.wall, self.files.values())
            for file in rules.to_free(self.files.values(), len(self.files)):
                result = file.result
                record = ResultsRemoved(result.job, [(result.index, result.number)], FOR_ROOM)
                if result.save:
                    record = ResultsRemoved(result.job, [], FOR_ROOM, [(result.index, result.save)])
                process.put(StoreChanged(partial(self._remove_if_spare, rules, file), record))

    def _remove_if_spare(self, rules, file):
        if self.files.get(file.result) == file and rules.standing(file).may_go:
            self.remove(file.result)

    def forget(self, jobs):
        for result in [result for result in self.files if result.job in jobs]:
            self.remove(result)

    def remove(self, result):
        if result.save:
            self.world.checkpoints.check_removal(result)
        else:
            assert result in self.fetched, f"{result} was removed, and its owner has not fetched it"
        self.removed += self.files.pop(result, None) is not None
