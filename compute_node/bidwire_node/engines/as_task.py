"""Calls a function with a task's rights: in a child, unless those are the agent's own.

A process has one user and one working folder, so a thread would not do. The child's real user stays the
agent's, so the task can neither signal nor trace it.
"""

import os
import pickle
import pwd
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple, cast

from bidwire_node.engines.rights import Rights, as_agent
from bidwire_node.programs import running
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.runtime.threads import in_thread

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_CHILD = (sys.executable, "-P", "-c", f"import {__name__} as child; child.main()")


async def as_task(work: Callable[[Rights, *_Args], _T], rights: Rights, *args: *_Args) -> _T:
    """Raises the `OSError` or `BidwireError` of `work`. Cancelling stops it."""
    if rights.are_the_agents:
        return await in_thread(work, rights, *args)
    request = await in_thread(pickle.dumps, (work, rights, args))
    async with running(_CHILD, cwd="/", stdin=subprocess.PIPE, stderr=None) as child:
        assert child.stdin
        assert child.stdout
        await child.stdin.send(request)
        reply = b"".join([data async for data in child.stdout])
        if code := await child.wait():
            raise ClusterError(f"the process that handles the task's files ended with {code}")
    result, error = pickle.loads(reply)
    if error:
        raise error
    return cast(_T, result)


def _end_with_the_agent() -> None:
    """The next agent does the work again, and must not find this child still at it."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    # This imports the work's module, which the user may be unable to read.
    work, rights, args = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_agent, daemon=True).start()
    result, failure = None, None
    try:
        if rights.user:
            user = pwd.getpwnam(rights.user)
            os.initgroups(user.pw_name, user.pw_gid)
            os.setegid(user.pw_gid)
            os.seteuid(user.pw_uid)
        result = work(rights, *args)
    except (OSError, BidwireError) as error:
        failure = error
    with as_agent():
        pickle.dump((result, failure), sys.stdout.buffer)
