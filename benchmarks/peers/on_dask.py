"""The workloads on Dask's local cluster, with a worker process for each slot."""

import subprocess

from distributed import Client, LocalCluster
from driver import COMMAND, SLOTS, echoed, require_isolation, serve


def succeeds(command: list[str]) -> bool:
    return subprocess.call(command) == 0


def echo(value: int) -> int:
    return value


def main() -> None:
    require_isolation()
    with (
        LocalCluster(n_workers=SLOTS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as pool,
        Client(pool) as client,
    ):

        def one_job(tasks: int) -> list[bool]:
            return list(client.gather(client.map(succeeds, [COMMAND] * tasks, pure=False)))

        def separate(tasks: int) -> list[bool]:
            return list(client.gather([client.submit(succeeds, COMMAND, pure=False) for _ in range(tasks)]))

        def calls(count: int) -> list[bool]:
            return echoed(client.gather([client.submit(echo, index, pure=False) for index in range(count)]))

        serve({"one_job": one_job, "separate": separate, "single": separate, "calls": calls})


if __name__ == "__main__":
    main()
