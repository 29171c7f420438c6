"""A node's saving of a checkpoint, as a model, and the requester's real `Checkpoints` that answers it.

A save's content is how many seconds of its work the task has done.
"""

from functools import partial

from bidwire_requester.server.checkpoints import Checkpoints
from bidwire_requester.state.records import ResultsRemoved
from bidwire_requester.state_machine import StoreChanged
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.files.file_store import result_key
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.transfer import SUPERSEDED, Result, Saved

# It changes nothing, and so only proves that its writer leads.
_CONFIRM = ResultsRemoved("", [], "")


class Saver:
    """For one attempt, while one agent lives. What outlasts that is in the keeper's `process`."""

    def __init__(self, host, kept):
        self._host, self._world, self._agent = host, host.world, host.agent
        self._identity, self._process = kept.identity, host.processes[kept.seq]
        self._is_busy = self._is_refused = False
        self._then = None
        self._world.after(self._process.spec.checkpoint_every_s, self._at_interval)

    def _at_interval(self):
        if self._agent.alive and self._process.ended is None:
            self._save()
            self._world.after(self._process.spec.checkpoint_every_s, self._at_interval)

    def save_last(self, then):
        self._then = then
        self._save()

    def _save(self):
        world, process, identity = self._world, self._process, self._identity
        if self._is_busy:
            return
        progress_s = process.progress_s(world.time)
        if progress_s > process.saved_s and not self._is_refused:
            self._is_busy = True
            process.last_save = max(int(world.now.wall * 1000), process.last_save + 1)
            save = Result(identity.job, identity.index, identity.number, process.last_save)
            world.checkpoints.progress_s[save] = progress_s
            self._ask(save, SaveService.put, self._stored)
        elif self._then:
            then, self._then = self._then, None
            then()

    def _stored(self, save):
        self._world.after(self._host.publishing_s / 2, self._ask, save, SaveService.note, self._acknowledged)

    def _acknowledged(self, save):
        self._world.checkpoints.acknowledged(save)
        self._process.saved_s = self._world.checkpoints.progress_s[save]
        self._go_on()

    def _go_on(self):
        self._is_busy = False
        if self._then:
            self._save()

    def _ask(self, save, request, then):
        """Again and again, until one answer comes."""
        world, host, answers = self._world, self._host, []

        def answered(failure):
            answers.append(failure)
            if self._agent.alive and len(answers) == 1:
                self._is_refused |= failure == SUPERSEDED
                self._go_on() if failure else then(save)

        def send():
            if self._agent.alive and not answers:
                for process in world.requesters:
                    reply = partial(world.transmit, process, host, deliver=answered)
                    world.transmit(host, process, save, partial(request, process.saves, reply))
                world.after(1.0, send)

        send()


class _Journalled:
    def __init__(self, record):
        self.record = record

    def __await__(self):
        yield self.record


class SaveService:
    """Runs the coroutines of one requester's `Checkpoints` under the world's clock."""

    def __init__(self, process):
        self._process, self._world = process, process.world
        state, confirm = process.machine.cluster.state, partial(_Journalled, _CONFIRM)
        context = StoreContext(None, None, process.world.config, state, None, confirm, _Journalled)
        self._real = Checkpoints(context, self, None)

    async def find(self, key):
        return any(result_key(result) == key for result in self._world.store.files)

    def put(self, reply, save):
        async def put():
            await self._real.check(save)
            self._world.store.put(save)

        self._run(put(), reply)

    def note(self, reply, save):
        self._run(self._real.note(Saved(save, 0.0, 1, True)), reply)

    def _run(self, coroutine, reply):
        if not self._process.alive:
            coroutine.close()
            return
        try:
            record = coroutine.send(None)
        except StopIteration:
            reply(None)
        except ClusterError as error:
            reply(error.code)
        else:
            self._process.put(
                StoreChanged(partial(self._world.after, 0, self._run, coroutine, reply), record)
            )
