"""Makes a Bidwire job of a script, its options, and any of Bidwire's flags, which override those."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from bidwire.jobfile.fields import Settings
from bidwire.jobfile.inputs import TypedInput
from bidwire.jobfile.job import job_from_settings
from bidwire.jobfile.values import LocalPath
from bidwire.jobfile.variables import Verbatim
from bidwire.slurm.bundle import bundle
from bidwire.slurm.dependencies import Dependencies
from bidwire.slurm.exported import callers_environment, with_given_names
from bidwire.slurm.job_options import from_flags, from_variables, merged, path, text
from bidwire.slurm.needs import Cluster, idle_options, needs
from bidwire.slurm.runtime import layout, values
from bidwire.slurm.runtime.arguments import Option
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.script import Script, directives, read_script
from bidwire.slurm.timing import array, requeueing, timing
from bidwire.slurm.variables import slurm_variables
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import CHECKPOINT_GRACE_S, JobSpec

# An older node lacks variables that the runtime reads.
_OLDEST_NODE = "0.2.0"
Warn = Callable[[str], None]


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise InputError(str(refusal)) from None


def from_command(words: Sequence[str], flags: Settings, warn: Warn) -> "ScriptJob":
    """`words` are a script's path and its arguments."""
    with as_input_errors():
        job = ScriptJob(read_script(words[0]), words[1:], [], flags, warn, is_literal=False)
        if option := job.options.get("test-only"):
            raise option.refusal("this would submit the job: take it out, and use --dry-run")
        return job


class ScriptJob:
    """`given` are the command line's options. Unless it `writes_files`, its output goes only to the logs.

    What comes through Slurm's own commands `is_literal`: it has none of Bidwire's placeholders.
    """

    def __init__(
        self,
        script: Script,
        arguments: Sequence[str],
        given: list[Option],
        flags: Settings,
        warn: Warn,
        *,
        writes_files: bool = True,
        is_literal: bool = True,
    ) -> None:
        self._script, self._arguments, self._warn = script, tuple(arguments), warn
        self._writes_files, self._is_literal = writes_files, is_literal
        self._flags = {key: value for key, value in flags.items() if key != "command"}
        in_script, self._notes = directives(script)
        self.options = merged(
            in_script, from_variables() if writes_files else [], given, [*from_flags(flags)]
        )
        # The job as far as it can be told without a cluster. So a fault in the script is told first.
        self.draft = self._job(Cluster(), Dependencies(), lambda _: None)

    def preview(self, cluster: Cluster) -> JobSpec:
        """For a dry run: the job without the runtime that starts its script, and without the environment."""
        spec = self._job(cluster._replace(binding=False), None, self._warn)
        command = (self._script.path or self._script.name, *self._arguments)
        oldest = self._flags.get("min_version", "")
        return replace(spec, command=command, inputs=spec.inputs[:-1], min_version=oldest)

    def spec(self, cluster: Cluster, after: Dependencies | None) -> JobSpec:
        """The client adds the runtime and the `environment`."""
        return self._job(cluster, after, self._warn)

    @property
    def name(self) -> str:
        return (text(self.options, "job-name") or self._script.name).encode(errors="replace").decode()[:253]

    def environment(self) -> dict[str, str]:
        env = callers_environment(self.options.get("export"))
        if self._flags.get("requirements"):  # The node builds the job's Python, and puts that on the PATH.
            for name in "PATH", "VIRTUAL_ENV", "PYTHONHOME", "PYTHONPATH":
                env.pop(name, None)
        return env

    def _job(self, cluster: Cluster, after: Dependencies | None, warn: Warn) -> JobSpec:
        options, flags, notes = self.options, self._flags, list(self._notes)
        with as_input_errors():
            is_attended = not self._writes_files or bool(flags.get("stdin") or flags.get("tty"))
            shape, settings = needs(options, flags, cluster, notes)
            settings |= timing(options, after, notes) | requeueing(options, is_attended) | self._folder()
            settings |= {} if flags.get("matrix") else array(options)
            env = slurm_variables(options, self.name, shape, cluster.nodes) | self._runtime_settings(settings)
            env[layout.SETTING + "ASKED"] = f"{shape.cpus} {shape.memory_mib} {shape.gpus}"
        env = {name: Verbatim(value) for name, value in env.items()}
        env["SLURM_SUBMIT_DIR"] = "$BIDWIRE_INPUTS" if flags.get("uploads") else Verbatim(os.getcwd())
        shown_as = self._script.name if self._writes_files else "srun"
        packed = TypedInput("", layout.BUNDLE, "", bundle(self._script.text))
        spec = job_from_settings(
            {
                "name": self.name,
                "kill_grace_s": CHECKPOINT_GRACE_S if flags.get("checkpoint") else values.KILL_WAIT_S,
            }
            | settings
            | flags
            | {
                "command": tuple(layout.command("batch", *self._arguments, name=shown_as)),
                "resources": settings["resources"],
                "nodes": shape.nodes,
                "min_version": flags.get("min_version") or _OLDEST_NODE,
                "env": env | flags.get("env", {}),
                "inputs": (*flags.get("inputs", ()), packed),
            },
            warn,
            is_literal=self._is_literal,
        )
        spec = with_given_names(spec)
        if idle := idle_options(options, cluster):
            notes.append(f"{', '.join(idle)} {'change' if idle[1:] else 'changes'} nothing here")
        for note in notes:
            warn(note)
        if spec.origin and spec.workdir == os.getcwd() and "workdir" not in flags:
            # So that a node takes it only if its folder of that name is the caller's.
            return replace(spec, origin=replace(spec.origin, folder=spec.workdir))
        return spec

    def _folder(self) -> Settings:
        """With an upload, the task's fresh folder stands in for the caller's."""
        if self._flags.get("uploads") and "chdir" not in self.options:
            return {}
        return {"workdir": LocalPath(os.path.abspath(path(self.options, "chdir") or "."), "")}

    def _runtime_settings(self, settings: Settings) -> dict[str, str]:
        options, is_array = self.options, "count" in settings
        if "signal" in options:
            values.early_signal(options["signal"])
        found = {
            "SCRIPT": self._script.path,
            "FOLDER": settings["workdir"].typed if "chdir" in options else "",
            "TERMINAL": "yes" * ("pty" in options),
            "ARRAY": text(options, "array").partition("%")[0] * is_array,
            "SIGNAL": text(options, "signal"),
            "OPEN_MODE": "append" * ("open-mode" in options and values.appends(options["open-mode"])),
            "REQUEUE": "no" * ("requeue_on" not in settings),
        }
        if self._writes_files:
            usual = "slurm-%A_%a.out" if is_array else "slurm-%j.out"
            found |= {
                "OUTPUT": path(options, "output") or usual,
                "ERROR": path(options, "error"),
                "INPUT": path(options, "input"),
            }
        return {layout.SETTING + name: value for name, value in found.items() if value}
