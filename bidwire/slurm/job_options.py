"""Gathers a job's options: the script's, then SBATCH_* variables, the command line, and Bidwire's flags."""

import os
from collections.abc import Iterator, Mapping

from bidwire.jobfile.fields import Settings
from bidwire.slurm.runtime.arguments import Option, by_name
from bidwire.slurm.runtime.options import honoured
from bidwire.slurm.shape import MEMORY_OPTIONS

Options = Mapping[str, Option]

_NAMED_ALIKE = """
    account constraint cpus-per-gpu distribution error exclusive export gpus gpus-per-node gpus-per-task gres
    input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output partition qos requeue signal wait
"""
_VARIABLES = {f"SBATCH_{name.upper().replace('-', '_')}": name for name in _NAMED_ALIKE.split()}
_VARIABLES |= {"SBATCH_ARRAY_INX": "array", "SBATCH_MEM_PER_NODE": "mem", "SBATCH_TIMELIMIT": "time"}
# A later source's option replaces its rivals from earlier ones.
_RIVALS = (MEMORY_OPTIONS, ("cpus-per-task", "cpus-per-gpu"))


def from_variables() -> list[Option]:
    return [
        Option(name, os.environ[its], f"${its}") for its, name in _VARIABLES.items() if os.environ.get(its)
    ]


def from_flags(flags: Settings) -> Iterator[Option]:
    """Those from which the script's variables follow."""
    if "nodes" in flags:
        yield Option("nodes", str(flags["nodes"]))
    if "count" in flags:
        yield Option("array", f"0-{flags['count'] - 1}")
    if flags.get("name"):
        yield Option("job-name", flags["name"])


def merged(*sources: list[Option]) -> Options:
    """Each overrides those before it."""
    found: dict[str, Option] = {}
    for source in map(honoured, sources):
        given = by_name(source)
        if len(sizes := [given[name] for name in MEMORY_OPTIONS if name in given]) > 1:
            raise sizes[1].refusal(f"it cannot go with --{sizes[0].name}: keep one")
        replaced = [name for rivals in _RIVALS if given.keys() & rivals for name in rivals]
        found = {name: option for name, option in found.items() if name not in replaced}
        for option in source:
            if option.name.endswith("requeue"):
                found.pop("requeue" if option.name == "no-requeue" else "no-requeue", None)
            found[option.name] = option
    return found


def text(options: Options, name: str) -> str:
    return options[name].value if name in options else ""


def path(options: Options, name: str) -> str:
    """Slurm would take a ~ as it stands, and nobody wants a folder of that name."""
    return os.path.expanduser(text(options, name))
