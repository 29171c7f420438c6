"""Decides where among the job's nodes a step's tasks go, and holds their CPUs and GPUs."""

from __future__ import annotations

import fcntl
import itertools
import os
import time
from typing import Mapping, NamedTuple

from . import values
from .arguments import Option
from .layout import own_file
from .lists import hosts_in, read_counts, spread
from .refusal import Refusal

# A node's CPUs and GPUs are bytes of one file, and a step locks those that it uses.
_BYTES_A_KIND = 2**16
_RETRY_S = 0.1


class Share(NamedTuple):
    """One node's part in a step. `gpus` is None if the step did not ask for any."""

    node: int
    tasks: int
    gpus: list[int] | None


def job_gpus() -> list[str]:
    """On this node. Every node has as many."""
    return os.environ["SLURM_JOB_GPUS"].split(",") if os.environ.get("SLURM_JOB_GPUS") else []


class Placement:
    def __init__(self, options: Mapping[str, Option], env: Mapping[str, str]) -> None:
        self._options = options
        self.hosts = hosts_in(env["SLURM_JOB_NODELIST"])
        self._own_name = {env["SLURMD_NODENAME"]: int(env.get("BIDWIRE_NODE_RANK", 0))}
        self._cpus, self._gpus = int(env["BIDWIRE_CPUS"]), len(job_gpus())
        self._allotted = read_counts(env["SLURM_TASKS_PER_NODE"])
        self._needed, self._allowed = self._nodes_named()
        self._asked = values.gpu_request(options)
        if not any(gpus.number for gpus in self._asked) and "SLURM_GPUS_PER_TASK" in env:
            self._asked = values.gpu_request({"gpus-per-task": Option("", env["SLURM_GPUS_PER_TASK"])})
        self.gpus_per_task = self._asked.per_task.number
        self._counts = self._tasks_by_node(env)
        self.given_cpus = values.cpus_per_task(options) or int(env.get("SRUN_CPUS_PER_TASK") or 0)
        if "cpus-per-gpu" in options:
            gpus = self._gpus_for(self._counts[0]) or self._gpus
            self.given_cpus = max(options["cpus-per-gpu"].number() * gpus // self._counts[0], 1)
        fair = max(self._cpus // self._counts[0], 1)
        self._held_cpus = self.given_cpus or min(int(env.get("SLURM_CPUS_PER_TASK") or 1), fair)
        self.cpus_per_task = self.given_cpus or (self._held_cpus if "SLURM_CPUS_PER_TASK" in env else fair)
        # A step within a step would wait for its own parent.
        self._shares_freely = "overlap" in options or "overcommit" in options or "SLURM_STEP_ID" in env
        if self._gpus_for(self._counts[0]) > self._gpus:
            raise Refusal(
                f"the step needs {self._gpus_for(self._counts[0])} GPUs on a node,"
                f" and the job has {self._gpus}: ask sbatch for more"
            )

    def _nodes_named(self) -> tuple[list[int], list[int]]:
        options, everywhere = self._options, range(len(self.hosts))
        known = {**self._own_name, **{host: node for node, host in reversed(list(enumerate(self.hosts)))}}
        named = hosts_in(options["nodelist"].value) if "nodelist" in options else []
        if strangers := [host for host in named if host not in known]:
            raise options["nodelist"].refusal(
                f"{strangers[0]} is not in $SLURM_JOB_NODELIST: choose from that"
            )
        left_out = (
            {known.get(host) for host in hosts_in(options["exclude"].value)} if "exclude" in options else ()
        )
        first = options["relative"].number(0, len(self.hosts) - 1) if "relative" in options else 0
        needed = list(dict.fromkeys(known[host] for host in named))
        return needed, needed + [n for n in everywhere[first:] if n not in left_out and n not in needed]

    def _tasks_by_node(self, env: Mapping[str, str]) -> list[int]:
        options = self._options
        least, most = values.node_range(options["nodes"]) if "nodes" in options else (1, 0)
        if max(least, len(self._needed)) > len(self._allowed):
            raise Refusal(f"the step needs {least} nodes, and has {len(self._allowed)}: ask sbatch for more")
        per_node = options["ntasks-per-node"].number() if "ntasks-per-node" in options else 0
        tasks = options["ntasks"].number() if "ntasks" in options else 0
        if self.gpus_per_task and not tasks:
            tasks = self._asked.in_all.number // self.gpus_per_task
        nodes = min(most or len(self._needed) or len(self._allowed), len(self._allowed))
        if tasks:
            nodes = min(nodes, tasks if most or not per_node else -(-tasks // per_node))
            return spread(tasks, nodes)
        if per_node or "SLURM_NTASKS" not in env:
            return [per_node or int(env.get("SLURM_NTASKS_PER_NODE") or 1)] * nodes
        if nodes == len(self.hosts):
            return spread(int(env["SLURM_NTASKS"]), min(nodes, int(env["SLURM_NTASKS"])))
        return [max(self._allotted)] * nodes

    def _gpus_for(self, tasks: int) -> int:
        asked = self._asked
        return max(
            asked.per_node.number, asked.per_task.number * tasks, -(-asked.in_all.number // len(self._counts))
        )

    def claim(self) -> list[Share]:
        """Waits, as Slurm does, until other steps have left enough. This process then holds it."""
        file = os.open(own_file("room"), os.O_CREAT | os.O_WRONLY)
        while True:
            with open(own_file("claiming"), "w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                shares = self._try(file)
            if shares:
                return shares
            if self._shares_freely:
                return self._try(None)
            time.sleep(_RETRY_S)

    def _try(self, file: int | None) -> list[Share]:
        shares: list[Share] = []
        choices = self._needed if len(self._needed) >= len(self._counts) else self._allowed
        for node in choices:
            tasks = self._counts[len(shares)]
            cpus, gpus = min(tasks * self._held_cpus, self._cpus), self._gpus_for(tasks)
            start = 2 * node * _BYTES_A_KIND
            held = _lock(file, start + _BYTES_A_KIND, self._gpus, gpus)
            if len(held) == gpus and len(_lock(file, start, self._cpus, cpus)) == cpus:
                shares.append(Share(node, tasks, held or None))
                if len(shares) == len(self._counts):
                    if self._shares_freely and file is not None:
                        fcntl.lockf(file, fcntl.LOCK_UN)
                    return sorted(shares, key=lambda share: share.node)
            elif file is not None:
                fcntl.lockf(file, fcntl.LOCK_UN, 2 * _BYTES_A_KIND, start)
                if node in self._needed[: len(self._counts)] and len(self._needed) <= len(self._counts):
                    break
        if file is not None:
            fcntl.lockf(file, fcntl.LOCK_UN)
        return []


def _lock(file: int | None, start: int, size: int, wanted: int) -> list[int]:
    """Up to `wanted` of the free places among `size`. Without a file, all count as free."""

    def is_taken_now(place: int) -> bool:
        try:
            if file is not None:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start + place)
        except (BlockingIOError, PermissionError):
            return False
        return True

    return list(itertools.islice(filter(is_taken_now, range(size)), wanted))
