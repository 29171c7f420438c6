"""Makes a Bidwire job of a script, its options, and any of Bidwire's flags, which override those."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from bidwire.jobfile.fields import Settings
from bidwire.jobfile.inputs import TypedInput
from bidwire.jobfile.job import job_from_settings
from bidwire.jobfile.values import LocalPath
from bidwire.jobfile.variables import Verbatim
from bidwire.slurm import dependencies, units
from bidwire.slurm.bundle import Key, bundle, callers_environment, stored_key, uploaded_runtime
from bidwire.slurm.dependencies import Dependencies
from bidwire.slurm.node_choice import default_partition, named_pools, selector, selectors_of, write_selectors
from bidwire.slurm.numbering import submit_numbered
from bidwire.slurm.runtime import layout, values
from bidwire.slurm.runtime.arguments import Option, by_name
from bidwire.slurm.runtime.lists import array_indices, write_counts
from bidwire.slurm.runtime.options import IDLE, honoured
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.script import Script, directives, read_script
from bidwire.slurm.shape import MEMORY_OPTIONS, Shape, shape_of, whole_nodes
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.model.job import CHECKPOINT_GRACE_S, MAX_TASKS, URGENT_PRIORITY, JobSpec
from bidwire_shared.protocol.views import NodeView
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.wire import MAX_SECONDS

if TYPE_CHECKING:
    from bidwire.client.async_client import AsyncClient, AsyncJob

# A held job is one that starts at the end of time.
HELD_UNTIL_S = float(MAX_SECONDS)
_BIDDING_S = 0.1
# An older node lacks variables that the runtime reads.
_OLDEST_NODE = "0.2.0"
# SBATCH_ and one of these is an option too. It overrides the script's, and yields to the command line's.
_FROM_VARIABLES = {
    **{
        name.upper().replace("-", "_"): name
        for name in (
            *(
                "account",
                "constraint",
                "cpus-per-gpu",
                "distribution",
                "error",
                "exclusive",
                "export",
                "gpus",
            ),
            *("gpus-per-node", "gpus-per-task", "gres", "input", "job-name", "mem-per-cpu", "mem-per-gpu"),
            *("no-requeue", "open-mode", "output", "partition", "qos", "requeue", "signal", "wait"),
        )
    },
    "ARRAY_INX": "array",
    "MEM_PER_NODE": "mem",
    "TIMELIMIT": "time",
}
# Each of these gives the script its value, as SLURM_ and this name.
_TO_VARIABLES = {
    **{
        name: name.upper().replace("-", "_")
        for name in (
            "cpus-per-gpu",
            "distribution",
            "gpu-bind",
            "gpus",
            "gpus-per-node",
            "gpus-per-task",
            "ntasks-per-gpu",
        )
    },
    "ntasks-per-node": "NTASKS_PER_NODE",
    "account": "JOB_ACCOUNT",
    "qos": "JOB_QOS",
    "dependency": "JOB_DEPENDENCY",
    "reservation": "JOB_RESERVATION",
}
_MEMORY_VARIABLES = {"mem": "MEM_PER_NODE", "mem-per-cpu": "MEM_PER_CPU", "mem-per-gpu": "MEM_PER_GPU"}
_RIVALS = (MEMORY_OPTIONS, ("requeue", "no-requeue"), ("cpus-per-task", "cpus-per-gpu"))

Warn = Callable[[str], None]


class Cluster(NamedTuple):
    """What is known of it. A dry run may know nothing, and is not `binding`."""

    nodes: Sequence[NodeView] = ()
    pools: Sequence[str] = ()
    binding: bool = False


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise InputError(str(refusal)) from None


def from_command(words: Sequence[str], flags: Settings, warn: Warn) -> "ScriptJob":
    """`words` are a script's path and its arguments."""
    with as_input_errors():
        job = ScriptJob(read_script(words[0]), words[1:], [], flags, warn)
        if option := job.options.get("test-only"):
            raise option.refusal("this would submit the job: take it out, and use --dry-run")
        return job


class ScriptJob:
    """`given` are the command line's options. Unless it `writes_files`, its output goes only to the logs."""

    def __init__(
        self,
        script: Script,
        arguments: Sequence[str],
        given: list[Option],
        flags: Settings,
        warn: Warn,
        *,
        writes_files: bool = True,
    ) -> None:
        self._script, self._arguments, self._warn, self._writes_files = (
            script,
            tuple(arguments),
            warn,
            writes_files,
        )
        self._flags = {key: value for key, value in flags.items() if key != "command"}
        in_script, self._notes = directives(script)
        from_variables = [
            Option(name, os.environ[f"SBATCH_{ending}"], f"$SBATCH_{ending}")
            for ending, name in _FROM_VARIABLES.items()
            if os.environ.get(f"SBATCH_{ending}") and writes_files
        ]
        self.options: dict[str, Option] = {}
        for options in in_script, from_variables, given, list(self._flags_as_options()):
            self._lay_over(by_name(honoured(options)))
        # The job as far as it can be told without a cluster. So a fault in the script is told first.
        self.draft = self._job(Cluster(), Dependencies(), None, lambda _: None)

    def _flags_as_options(self) -> Iterator[Option]:
        """Those from which the script's variables follow."""
        if "nodes" in self._flags:
            yield Option("nodes", str(self._flags["nodes"]))
        if "count" in self._flags:
            yield Option("array", f"0-{self._flags['count'] - 1}")
        if self._flags.get("name"):
            yield Option("job-name", self._flags["name"])

    def _lay_over(self, options: dict[str, Option]) -> None:
        if len(sizes := [options[name] for name in MEMORY_OPTIONS if name in options]) > 1:
            raise sizes[1].refusal(f"it cannot go with --{sizes[0].name}: keep one")
        for rivals in _RIVALS:
            if not options.keys().isdisjoint(rivals):
                self.options = {name: option for name, option in self.options.items() if name not in rivals}
        self.options |= options

    def preview(self, cluster: Cluster) -> JobSpec:
        """For a dry run: the job without the runtime that starts its script, and without the environment."""
        spec = self._job(cluster._replace(binding=False), None, None, self._warn)
        command = (self._script.path or self._script.name, *self._arguments)
        oldest = self._flags.get("min_version", "")
        return replace(spec, command=command, inputs=spec.inputs[:-1], min_version=oldest)

    async def spec(self, client: "AsyncClient") -> JobSpec:
        with as_input_errors():
            option = self.options.get("dependency")
            after = await dependencies.dependencies(client, option, self._name()) if option else None
        key = await stored_key(client) if self._environment() else None
        return self._job(await cluster_of(client), after, key, self._warn)

    async def submit(self, client: "AsyncClient", spec: JobSpec | None = None) -> "AsyncJob":
        return await submit_numbered(client, await self.upload(client, spec))

    async def upload(self, client: "AsyncClient", spec: JobSpec | None = None) -> JobSpec:
        """The runtime comes last, so that the job's commit is that of the user's own code."""
        spec = await client.upload(spec or await self.spec(client))
        return replace(spec, inputs=(*spec.inputs, await uploaded_runtime(client)))

    def _text(self, name: str) -> str:
        return self.options[name].value if name in self.options else ""

    def _path(self, name: str) -> str:
        """Slurm would take the ~ as it stands, and nobody wants a folder of that name."""
        return os.path.expanduser(self._text(name))

    def _name(self) -> str:
        return (self._text("job-name") or self._script.name).encode(errors="replace").decode()[:253]

    def _environment(self) -> dict[str, str]:
        env = callers_environment(self.options.get("export"))
        if self._flags.get("requirements"):  # The node builds the job's Python, and puts that on the PATH.
            for name in "PATH", "VIRTUAL_ENV", "PYTHONHOME", "PYTHONPATH":
                env.pop(name, None)
        return env

    def _job(self, cluster: Cluster, after: Dependencies | None, key: Key | None, warn: Warn) -> JobSpec:
        notes, flags = list(self._notes), self._flags
        with as_input_errors():
            shape, settings = self._placement(cluster, notes)
            settings |= self._order(after, notes) | self._array() | self._folder()
            env = self._variables(shape, cluster) | self._runtime_settings(settings)
        env = {name: Verbatim(value) for name, value in env.items()}
        env["SLURM_SUBMIT_DIR"] = "$BIDWIRE_INPUTS" if flags.get("uploads") else Verbatim(os.getcwd())
        packed = TypedInput("", layout.BUNDLE, "", bundle(self._script.text, self._environment(), key))
        spec = job_from_settings(
            {
                "name": self._name(),
                "kill_grace_s": CHECKPOINT_GRACE_S if flags.get("checkpoint") else values.KILL_WAIT_S,
            }
            | settings
            | flags
            | {
                "command": tuple(layout.command("batch", *self._arguments, name=self._name())),
                "resources": settings["resources"] | flags.get("resources", {}) | self._without_gpus(),
                "nodes": shape.nodes,
                "min_version": flags.get("min_version") or _OLDEST_NODE,
                "env": env | flags.get("env", {}),
                "inputs": (*flags.get("inputs", ()), packed),
                "secrets": (*flags.get("secrets", ()), *(key[:1] if key else ())),
            },
            warn,
        )
        if idle := self._idle(cluster):
            notes.append(f"{', '.join(idle)} {'change' if idle[1:] else 'changes'} nothing here")
        for note in notes:
            warn(note)
        if spec.origin and spec.workdir == os.getcwd() and "workdir" not in flags:
            # So that a node takes it only if its folder of that name is the caller's.
            return replace(spec, origin=replace(spec.origin, folder=spec.workdir))
        return spec

    def _without_gpus(self) -> Settings:
        return {"gpu_models": ()} if self._flags.get("resources", {}).get("gpu_milli") == 0 else {}

    def _idle(self, cluster: Cluster) -> list[str]:
        idle = [f"--{name}" for name in self.options if name in IDLE]
        if self._text("exclusive").startswith(("user", "mcs")):
            idle.append(f"--exclusive={self._text('exclusive')}")
        partition = self._text("partition")
        if (
            partition
            and partition != default_partition(cluster.nodes)
            and not named_pools(self.options, cluster.pools)
        ):
            idle.append(f"--partition (no pool is named {partition})" if cluster.pools else "--partition")
        return idle

    def _placement(self, cluster: Cluster, notes: list[str]) -> tuple[Shape, Settings]:
        options, is_overridden = self.options, "select" in self._flags
        shape = shape_of(options, ())
        strict = cluster.binding and bool(cluster.nodes)
        selectors = [] if is_overridden else list(selectors_of(options, cluster.nodes, cluster.pools, strict))
        nodes = [node for node in cluster.nodes if all(each.matches(node.labels) for each in selectors)]
        if not self._flags.get("resources"):
            shape = shape_of(options, nodes)
        if "exclusive" in options and not self._text("exclusive").startswith(("user", "mcs")):
            shape, whole = whole_nodes(shape, nodes)
            if not whole:
                notes.append("--exclusive takes all of a node that fits the job, and none is known yet")
            elif len(whole) < len(nodes):
                selectors.append(selector("name", "in", [node.name for node in whole]))
        resources = {
            "cpu_milli": shape.cpus * 1000,
            "memory_bytes": shape.memory_mib << 20,
            "gpu_milli": shape.gpus * 1000,
            "gpu_models": (shape.gpu_model,) if shape.gpu_model else (),
        }
        only_rank_0 = True if shape.nodes > 1 else None
        return shape, {
            "resources": resources,
            "select": write_selectors(selectors),
            "only_rank_0": only_rank_0,
        }

    def _order(self, after: Dependencies | None, notes: list[str]) -> Settings:
        """When the job starts and ends."""
        options = self.options
        limit_s = values.limit_s(options["time"]) if "time" in options else None
        settings: Settings = {"timeout_s": limit_s}
        if "dependency" in options:
            dependencies.conditions(options["dependency"])
            after = after or dependencies.unchecked(options["dependency"])
            settings |= {"after": after.after, "after_any": after.after_any}
            if after.is_widened:
                notes.append("--dependency waits for all of an array here, and not for one element")
        if "hold" in options or "begin" in options:
            settings["start_at"] = (
                HELD_UNTIL_S if "hold" in options else round(units.moment(options["begin"]).timestamp())
            )
        if "deadline" in options:
            if options.keys() & {"dependency", "hold", "begin"}:
                raise options["deadline"].refusal(
                    "it cannot go with --dependency, --begin or --hold: leave it out"
                )
            settings["queue_timeout_s"] = int(
                units.moment(options["deadline"]).timestamp() - time.time() - (limit_s or 0)
            )
            if settings["queue_timeout_s"] <= 0:
                raise options["deadline"].refusal("the job cannot end by then: give a later one")
        if "nice" in options:
            nice = options["nice"].number(-(10**9), 10**9) if self._text("nice") else 100
            settings["priority"] = min(-nice, URGENT_PRIORITY - 1)
        if (
            "no-requeue" in options
            or not self._writes_files
            or self._flags.get("stdin")
            or self._flags.get("tty")
        ):
            return settings | {"on_lost": "fail"}
        return settings | {"requeue_on": layout.REQUEUE_CODE, "preemptible": "requeue" in options or None}

    def _array(self) -> Settings:
        if not (option := self.options.get("array")) or self._flags.get("matrix"):
            return {}
        indices, percent, most = option.value.partition("%")
        try:
            count = len(array_indices(indices))
            if percent and not (most.isascii() and most.isdigit() and len(most) < 8):
                raise Refusal("after the % comes the number of elements that may run at once")
        except Refusal as refusal:
            raise option.refusal(str(refusal)) from None
        return {"count": count, "max_running": min(int(most or 0), MAX_TASKS) or None}

    def _folder(self) -> Settings:
        """With an upload, the task's fresh folder stands in for the caller's."""
        if self._flags.get("uploads") and "chdir" not in self.options:
            return {}
        return {"workdir": LocalPath(os.path.abspath(self._path("chdir") or "."), "")}

    def _variables(self, shape: Shape, cluster: Cluster) -> dict[str, str]:
        """Those of Slurm's that are the same for every task. The runtime adds the rest."""
        options = self.options
        found: dict[str, object] = {
            "JOB_NAME": self._name(),
            "JOB_USER": user_name(),
            "JOB_PARTITION": self._text("partition") or default_partition(cluster.nodes),
            "CLUSTER_NAME": "bidwire",
            "SUBMIT_HOST": socket.gethostname(),
            "TASKS_PER_NODE": write_counts(shape.tasks_by_node),
            **{variable: options[name].value for name, variable in _TO_VARIABLES.items() if name in options},
            **{
                its: units.mebibytes(options[name])
                for name, its in _MEMORY_VARIABLES.items()
                if name in options
            },
        }
        if not shape.memory_mib:  # --mem=0 is all of a node's.
            found.pop("MEM_PER_NODE", None)
        if shape.tasks:  # Lightning starts no workers of its own if it finds this.
            found["NTASKS"] = found["NPROCS"] = shape.tasks
        if cpus := values.cpus_per_task(options):
            found["CPUS_PER_TASK"] = cpus
        if "distribution" in options:
            values.is_cyclic(options["distribution"])
        if "gpu-bind" in options:
            values.bound_gpus(options["gpu-bind"])
        if each := values.gpu_request(options).per_task.number:
            found.setdefault("GPUS_PER_TASK", each)
        return {f"SLURM_{name}": str(value) for name, value in found.items()}

    def _runtime_settings(self, settings: Settings) -> dict[str, str]:
        options, is_array = self.options, "count" in settings
        if "signal" in options:
            values.early_signal(options["signal"])
        found = {
            "SCRIPT": self._script.path,
            "FOLDER": settings["workdir"].typed if "chdir" in options else "",
            "TERMINAL": "yes" * ("pty" in options),
            "ARRAY": self._text("array").partition("%")[0] * is_array,
            "SIGNAL": self._text("signal"),
            "OPEN_MODE": "append" * ("open-mode" in options and values.appends(options["open-mode"])),
            "REQUEUE": "no" * ("requeue_on" not in settings),
            # The caller's environment gives way to these.
            "GIVEN": " ".join([*self._flags.get("env", ()), *self._flags.get("secrets", ())]),
        }
        if self._writes_files:
            usual = "slurm-%A_%a.out" if is_array else "slurm-%j.out"
            found |= {
                "OUTPUT": self._path("output") or usual,
                "ERROR": self._path("error"),
                "INPUT": self._path("input"),
            }
        return {layout.SETTING + name: value for name, value in found.items() if value}


async def cluster_of(client: "AsyncClient") -> Cluster:
    nodes = [node for node in await client.nodes() if node.state != "lost"]
    return Cluster(nodes, [pool.name for pool in await client.pools()], binding=True)


def needs_attention(reason: str | None) -> bool:
    """Whether a job waits for more than room: mostly, for a node that sees its folder."""
    return bool(
        reason and (reason.startswith(("no node", "the cluster has no")) or "--shared-path" in reason)
    )


async def why_stuck(job: "AsyncJob") -> str | None:
    """Why waiting will not start a new job, if the nodes have said so by now."""
    if job.never_fits:
        return job.never_fits
    with contextlib.suppress(ClusterError):
        for pause_s in 0, _BIDDING_S:
            await asyncio.sleep(pause_s)
            if (status := await job.status(limit=0)).state != "queued":
                break
            if needs_attention(status.reason):
                return status.reason
    return None
