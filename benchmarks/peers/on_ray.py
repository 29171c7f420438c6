"""The workloads as Ray tasks. Ray has no arrays, so one job and separate jobs are the same to it."""

import os
import subprocess
from pathlib import Path

from driver import COMMAND, SLOTS, echoed, require_isolation, serve


def succeeds(command: list[str]) -> bool:
    return subprocess.call(command) == 0


def echo(value: int) -> int:
    return value


def main() -> None:
    require_isolation()
    # Without these, Ray asks the clouds' metadata addresses where it runs.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with Path.home().joinpath("ray_bootstrap_config.yaml").open("x") as config:
        config.write("provider: {type: local}\n")
    import ray

    ray.init(
        address="local", num_cpus=SLOTS, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1"
    )
    task = ray.remote(num_cpus=1)(succeeds)
    call = ray.remote(num_cpus=1)(echo)

    def separate(tasks: int) -> list[bool]:
        return list(ray.get([task.remote(COMMAND) for _ in range(tasks)]))

    def calls(count: int) -> list[bool]:
        return echoed(ray.get([call.remote(index) for index in range(count)]))

    serve({"separate": separate, "single": separate, "calls": calls})
    ray.shutdown()


if __name__ == "__main__":
    main()
