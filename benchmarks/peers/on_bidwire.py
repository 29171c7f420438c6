"""The workloads on a `bidwire up` in its default configuration, through the Python client."""

import contextlib
import functools
import os
import subprocess
import sys

from driver import COMMAND, SLOTS, echoed, serve

import bidwire

_CLI = [sys.executable, "-P", "-m", "bidwire"]


def echo(value: int) -> int:
    return value


def main() -> None:
    subprocess.run([*_CLI, "up", "--detach", "--cpu", str(SLOTS)], check=True)
    with bidwire.Client() as client, contextlib.ExitStack() as later:

        def one_job(tasks: int, owner: bidwire.Client = client) -> list[bool]:
            (summary,) = owner.wait_many([owner.submit(COMMAND, count=tasks)])
            return [True] * summary.counts["succeeded"]

        @functools.cache
        def colleague() -> bidwire.Client:
            with open("token", "wb", opener=functools.partial(os.open, mode=0o600)) as token:
                subprocess.run([*_CLI, "invite", "client", "ada"], stdout=token, check=True)
            return later.enter_context(bidwire.Client(credentials="token"))

        def results(jobs: list[bidwire.Job]) -> list[bool]:
            return [summary.state == "succeeded" for summary in client.wait_many(jobs)]

        @functools.cache
        def executor() -> bidwire.Executor:
            made = later.enter_context(bidwire.Executor(client, max_workers=SLOTS))
            while len(set(made.map(lambda _: os.getpid(), range(100)))) < SLOTS:
                pass  # Until every worker has started.
            return made

        def calls(count: int) -> list[bool]:
            futures = [executor().submit(echo, index) for index in range(count)]
            return echoed(future.result() for future in futures)

        serve(
            {
                "one_job": one_job,
                "colleague": lambda tasks: one_job(tasks, colleague()),
                "separate": lambda tasks: results([client.submit(COMMAND) for _ in range(tasks)]),
                "submit_many": lambda tasks: results(client.submit_many([COMMAND] * tasks)),
                "single": lambda _: [client.submit(COMMAND).wait().state == "succeeded"],
                "calls": calls,
            }
        )
    subprocess.run([*_CLI, "down"], check=True)


if __name__ == "__main__":
    main()
