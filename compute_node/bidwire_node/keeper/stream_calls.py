"""Carries out the calls on the streams' socket."""

from functools import partial

from bidwire_node.keeper.attempt import CUT_OFF, Attempt
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.protocol import StartError
from bidwire_node.keeper.streams.caller import Caller
from bidwire_node.keeper.streams.calls import Attach, Call, Exec, Finished, InputEnded
from bidwire_node.keeper.streams.consoles import Input
from bidwire_node.keeper.supervisor import Supervisor
from bidwire_shared.protocol.streams import TASK_ENDED, UNSUPPORTED


class Calls:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def take(self, caller: Caller, call: Call) -> None:
        if isinstance(call, InputEnded):
            return
        attempt = self._supervisor.running.get(call.seq)
        try:
            if not attempt or attempt.returncode is not None:
                caller.finish(Finished(None, TASK_ENDED, "has ended"))
            elif isinstance(call, Exec):
                self._supervisor.guests.start(attempt, caller, call)
            elif isinstance(call, Attach):
                self._attach(caller, attempt, call)
            else:
                self._supervisor.say(attempt, call.text)
                caller.finish(Finished())
        except StartError as error:
            caller.finish(Finished(error.exit_code, message=str(error).encode(errors="replace").decode()))
        except OSError as error:
            caller.finish(Finished(None, "system", f"cannot be reached on its node: {cause(error)}"))

    def _attach(self, caller: Caller, attempt: Attempt, call: Attach) -> None:
        if isinstance(attempt.console, Input):
            attempt.console.attach(caller, partial(self._supervisor.fail, attempt, CUT_OFF))
        elif attempt.console:
            attempt.console.attach(caller, call, partial(self._supervisor.resume_output, attempt))
        else:
            caller.finish(Finished(None, UNSUPPORTED, "has no terminal and takes no input"))
