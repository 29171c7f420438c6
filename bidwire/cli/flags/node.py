"""The flags that describe a compute node, named as `node_settings` takes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import click

from bidwire.cli.flags import Decorator, combined
from bidwire.cli.flags.cluster import CLUSTER_GROUP
from bidwire.cli.help import GroupedCommand


class _Unsplit(click.types.StringParamType):
    """Leaves a variable whole: click would cut it at each space, also within a GPU's model."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]


class _Flag(NamedTuple):
    flag: str
    metavar: str
    help: str
    repeats: click.ParamType[Any] | None = None


_FLAGS = {
    "name": _Flag("--name", "NAME", "The node's name in the cluster. Default: the host name."),
    "pool": _Flag("--pool", "NAME", "The pool that the node belongs to. Default: default."),
    "address": _Flag(
        "--address",
        "HOST",
        "Where other nodes reach it, for --nodes. Default: its address towards the cluster.",
    ),
    "labels": _Flag("--label", "K=V", "A label for jobs to select by. Repeatable.", _Unsplit()),
    "state_dir": _Flag("--state-dir", "DIR", "Where the node keeps its identity, logs and work folders."),
    "cpu": _Flag("--cpu", "N", "The CPUs on offer, such as 8 or 0.5. Default: detected."),
    "memory": _Flag("--memory", "SIZE", "The memory on offer, such as 32GiB. Default: detected."),
    "disk": _Flag("--disk", "SIZE", "The disk on offer, such as 500GB. Default: detected."),
    "gpus": _Flag(
        "--gpus",
        "GPUS",
        "Declare GPUs instead of detecting them: 4xT4:16GiB, or none. Repeatable.",
        _Unsplit(),
    ),
    "volumes": _Flag(
        "--volume",
        "KIND=DIR[:SIZE]",
        "A local volume for tasks: shared (divided by size), or ssd or hdd (given whole). Repeatable.",
        click.STRING,
    ),
    "allow_outside_gpu_use": _Flag(
        "--allow-outside-gpu-use",
        "SIZE",
        "Offer a GPU while other programs hold up to this much of it: 4GiB, or any.",
    ),
    "max_job_cpu": _Flag("--max-job-cpu", "N", "The most CPUs that one task may ask for."),
    "max_job_memory": _Flag("--max-job-memory", "SIZE", "The most memory that one task may ask for."),
    "max_job_disk": _Flag("--max-job-disk", "SIZE", "The most disk that one task may ask for."),
    "max_job_gpu": _Flag("--max-job-gpu", "N", "The most GPUs that one task may ask for."),
    "engines": _Flag(
        "--engine", "NAME", "Offer only this engine: process, container or wasm. Repeatable.", _Unsplit()
    ),
    "container_runtime": _Flag(
        "--container-runtime", "PROGRAM", "podman, docker, or the path of one. Default: one that works."
    ),
    "container_flags": _Flag(
        "--container-flag",
        "FLAG",
        "A flag for every container's `run`, such as --ipc=host. Repeatable.",
        _Unsplit(),
    ),
    "shared_paths": _Flag(
        "--shared-path", "DIR", "A folder that is the same on every machine. Repeatable.", click.Path()
    ),
    "allow_paths": _Flag(
        "--allow-path", "DIR", "Open a folder to local inputs, results and mounts. Repeatable.", click.Path()
    ),
    "allow_urls": _Flag(
        "--allow-url",
        "PATTERN",
        "Open a host, a URL prefix or s3://bucket/prefix to inputs and results. Repeatable.",
        _Unsplit(),
    ),
    "cache_size": _Flag("--cache-size", "SIZE", "The most disk that cached inputs take. Default: 10GiB."),
    "env_cache_size": _Flag(
        "--env-cache-size", "SIZE", "The most disk that Python environments take. Default: 40GiB."
    ),
    "run_as": _Flag("--run-as", "USER", "Run tasks as this user. Default: the node's own."),
    "trust": _Flag(
        "--trust",
        "NAME",
        "Run this client's tasks unconfined, or everyone's with '*'. Repeatable.",
        _Unsplit(),
    ),
    "bid_hook": _Flag(
        "--bid-hook", "CMD", "A command that reads a job as JSON, and may decline or surcharge."
    ),
    "max_log": _Flag("--max-log", "SIZE", "The most output kept for each stream of a task. Default: all."),
}
NODE_FLAGS = {flag.flag for flag in _FLAGS.values()}
_NODE_GROUPS = {
    "What the node offers": "--cpu --memory --disk --gpus --volume --allow-outside-gpu-use --max-job-cpu"
    " --max-job-memory --max-job-disk --max-job-gpu --bid-hook",
    "How jobs find it": "--name --label --pool --address",
    "What tasks may use": "--allow-path --allow-url --run-as --trust --engine --container-runtime"
    " --container-flag",
    "What it keeps": "--state-dir --cache-size --env-cache-size --max-log",
    "Remembered flags": "--reset --unset",
}


class NodeCommand(GroupedCommand):
    groups = {
        "Start with these": "--join --shared-path --allow-path --cpu --memory",
        **_NODE_GROUPS,
        **CLUSTER_GROUP,
    }


class UpCommand(GroupedCommand):
    groups = {
        "Start with these": "--detach --listen --no-node --shared-path --reset",
        "The head": "--port --config --metrics-port --metrics-host --log-format",
        **_NODE_GROUPS,
    }


def _option(name: str, flag: _Flag) -> Decorator:
    # --label answers to BIDWIRE_NODE_LABEL and to BIDWIRE_NODE_LABELS.
    words = dict.fromkeys([flag.flag.removeprefix("--").replace("-", "_"), name])
    return click.option(
        flag.flag,
        name,
        metavar=flag.metavar,
        help=flag.help,
        type=flag.repeats,
        multiple=flag.repeats is not None,
        envvar=[f"BIDWIRE_NODE_{word.upper()}" for word in words],
    )


# A parameter for each flag: None unless given, or a tuple if the flag repeats.
node_flags = combined(*(_option(name, flag) for name, flag in _FLAGS.items()))


def node_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's parameters that describe the node."""
    return {name: parameters[name] for name in _FLAGS}


def node_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The arguments that give `bidwire node` the same flags. Keys that are no node flags are left out."""
    arguments = []
    for name, flag in _FLAGS.items():
        given = flags.get(name)
        values = given if isinstance(given, list | tuple) else [given]
        arguments += [f"{flag.flag}={value}" for value in values if value is not None]
    return arguments
