"""Ends a command in good order when its user leaves it."""

import asyncio
import signal
from collections.abc import Awaitable
from typing import TypeVar

import click

Result = TypeVar("Result")


class Left(Exception):
    """The user pressed Ctrl-\\, or the terminal has hung up."""


async def until_signal(work: Awaitable[Result]) -> Result:
    """A signal cancels it, so that it hangs up and restores the terminal, and then ends this process."""
    loop, task, caught = asyncio.get_running_loop(), asyncio.ensure_future(work), [signal.SIGQUIT]

    def stop(number: signal.Signals) -> None:
        caught.append(number)
        task.cancel()

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, stop, number)
    try:
        return await task
    except (asyncio.CancelledError, Left):
        raise click.exceptions.Exit(128 + caught[-1]) from None
